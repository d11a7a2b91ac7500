"""What a report shows, in the one form that the terminal, the page and Markdown all draw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from toolkit.records.formatting import machine_facts
from toolkit.records.schema import Finding, Report, Study, WorstImage

WIDE, NARROW = 720, 280  # a chart's two widths, in points

Tone = Literal["good", "warn", "bad", ""]


@dataclass(frozen=True)
class Marked:
    """A cell that stands out."""

    text: str
    tone: Tone

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]  # a line break is where a narrow column may break
    rows: Sequence[Sequence[str | Marked]]
    note: str = ""
    prose: bool = False  # words rather than figures, so set to the left
    chosen: str | None = None  # the first cell of the line to highlight
    is_charted: bool = False  # the page has a chart in its place
    is_folded: bool = False  # the page shows it on a click


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    draw: Callable[[int], str]  # SVG of this width


@dataclass(frozen=True)
class Statement:
    lead: str
    tone: Tone = ""
    lines: Sequence[str] = ()
    folded: bool = False  # the page shows the lines on a click
    logged: bool = False  # the command logs it as a warning, so the terminal leaves it out


@dataclass(frozen=True)
class Document:
    title: str
    summary: Sequence[Statement] = ()  # most important first; the terminal ends with it, in reverse
    tables: Sequence[Table] = ()
    charts: Callable[[], Sequence[Chart]] = tuple  # put off, since only the page needs Matplotlib
    pictures: Sequence[WorstImage] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[Statement] = ()
    legend: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    command: str | None = None
    ending: str | None = None  # a line of code, which comes after all else
    parts: Sequence["Document"] = ()
    reports: Mapping[str, Report] = field(default_factory=dict)  # the figures behind it, for CSV


def of_study(
    study: Study,
    title: str,
    tables: Sequence[Table],
    remarks: Sequence[str],
    charts: Callable[[], Sequence[Chart]] = tuple,
) -> Document:
    tone: Tone = "bad" if not study.passed else "good" if study.complete and not study.findings else "warn"
    facts = {"Measured": study.created, **machine_facts(study.environment)}
    summary = [Statement(study.summary, tone, remarks)]
    return Document(
        title, summary, tables, charts, findings=study.findings, environment=facts, command=study.command
    )
