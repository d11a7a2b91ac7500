"""What one page, document or printout shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolkit.report.gate import Gate
from toolkit.report.schema import Report
from toolkit.report.words import heading, subject


@dataclass(frozen=True)
class Overview:
    reports: Mapping[str, Report]  # by a label that tells them apart
    gates: Mapping[str, Gate] | None = None  # by the same labels
    warnings: Sequence[str] = ()

    def title(self, label: str) -> str:
        report = self.reports[label]
        return f"{subject(report)}, {label}" if len(self.reports) > 1 else heading(report)
