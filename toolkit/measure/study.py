"""Running the worker of a soak or a sweep, and keeping what it had measured if it is stopped or fails."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from toolkit.errors import WtkError
from toolkit.measure.jobs import RowJob
from toolkit.package.folder import Package
from toolkit.records.schema import RowStudy
from toolkit.system.privacy import shareable

S = TypeVar("S", bound=RowStudy)


@dataclass(frozen=True)
class StudyPlan:
    package: Package
    job: RowJob
    images: Path | None
    path: Path  # of the JSON
    patience_s: float
    command: str


def run_study(measure: Callable[[], None], so_far: Callable[[], S | None]) -> S:
    """`so_far` gives None while there is nothing worth keeping."""
    ending: dict[str, bool | str] = {"complete": True}
    try:
        measure()
    except (KeyboardInterrupt, WtkError) as error:
        if so_far() is None:
            raise
        ending = {"failure": shareable(str(error))} if isinstance(error, WtkError) else {}
    study = so_far()
    assert study
    return study.model_copy(update=ending)
