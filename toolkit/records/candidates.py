"""The report.json of a comparison of several models or input sizes."""

from typing import Literal

from toolkit.package.formats import NEWEST
from toolkit.package.literals import Size
from toolkit.records.schema import Interval, Report
from toolkit.system.record import Record


class Entrant(Record):
    """A model at an input size, and what was measured of it."""

    name: str
    package: str | None = None  # its folder, where that is known
    failure: str | None = None
    report: Report | None = None


class Candidate(Entrant):
    """With the figures of its best configuration, which are derived each time that the file is opened."""

    size: Size | None = None  # the first, if it has several
    tile: Size | None = None
    configuration: str | None = None
    map: float | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None
    measured: str = ""  # how those two were, as "at batch 1" or "under load"
    images_per_s: float | None = None
    batch: int | None = None  # that gives `images_per_s`
    threshold: float | None = None
    on_frontier: bool = False  # no other is both faster and as accurate
    is_eligible: bool = False  # it is correct, and inside the budgets
    map_gap: Interval | None = None  # 95%, of its mAP less that of the one that it is held against
    is_tie: bool | None = None  # that gap may be chance
    reason: str = ""


class Contest(Record):
    format: int = NEWEST["report"]
    tool: Literal["wtk"] = "wtk"
    kind: Literal["candidates"] = "candidates"
    complete: bool = True
    chosen: str | None = None  # a candidate's name
    held_against: str | None = None  # the candidate from which each `map_gap` is taken
    reason: str = ""
    caveats: tuple[str, ...] = ()
    load: str | None = None  # the line of Python that loads the choice
    candidates: tuple[Candidate, ...]
    command: str | None = None
    seconds: float | None = None

    @property
    def choice(self) -> Candidate | None:
        return next((each for each in self.candidates if each.name == self.chosen), None)
