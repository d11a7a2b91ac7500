"""What one page, document or printout shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from toolkit.analysis import cost
from toolkit.analysis.gate import Gate
from toolkit.records.formatting import heading, subject
from toolkit.records.schema import Report


@dataclass(frozen=True)
class Overview:
    reports: Mapping[str, Report]  # by a label that tells them apart
    gates: Mapping[str, Gate] | None = None  # by the same labels
    warnings: Sequence[str] = ()

    @cached_property
    def purchase(self) -> str | None:
        """Which machine to buy, where that is the question."""
        machines = [report.environment for report in self.reports.values()]
        asked = any(machine.gpu_type or machine.dollars_per_hour for machine in machines)
        done = all(report.complete for report in self.reports.values())
        return cost.purchase(self.reports) if asked and done else None

    def title(self, label: str) -> str:
        report = self.reports[label]
        return f"{subject(report)}, {label}" if len(self.reports) > 1 else heading(report)
