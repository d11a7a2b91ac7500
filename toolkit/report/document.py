"""What a study shows, in the one form that the page, Markdown and the terminal all draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.records.schema import Study
from toolkit.report import tables

WIDE, NARROW = 720, 280  # a chart's two widths, in points


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    draw: Callable[[Any, int], str]  # from the study and a width


@dataclass(frozen=True)
class Sheet:
    study: Study
    title: str
    tables: Sequence[tables.Table]
    charts: Callable[[], Sequence[Chart]] = tuple  # put off, since only the page needs Matplotlib
    remarks: Sequence[str] = ()

    @property
    def tone(self) -> str:
        study = self.study
        return "bad" if not study.passed else "good" if study.complete and not study.findings else "warn"

    @property
    def environment(self) -> dict[str, str]:
        return {"Measured": self.study.created, **tables.machine(self.study.environment)}
