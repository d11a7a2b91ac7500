"""Running the worker of a study, and keeping what it had measured if it is stopped or fails."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from toolkit.errors import WtkError
from toolkit.measure.jobs import RowJob
from toolkit.package.folder import Package
from toolkit.records.schema import RowKey, RowStudy
from toolkit.system.progress import Progress
from toolkit.system.subprocesses import run_worker

S_co = TypeVar("S_co", bound=RowStudy, covariant=True)


@dataclass(frozen=True)
class Plan:
    package: Package
    row: RowKey
    batches: tuple[int, ...]
    images: Path | None
    path: Path  # of the JSON
    patience_s: float = 600
    command: str | None = None

    @property
    def job(self) -> dict[str, Any]:
        export = {"folder": self.package.folder, "onnx_sha256": self.package.manifest.onnx_sha256}
        return {**export, "row": self.row, "batches": self.batches}


class Collector(Protocol[S_co]):
    def receive(self, item: dict[str, Any]) -> None: ...

    def result(self) -> S_co | None:
        """None while there is nothing worth keeping."""


def run_study(target: str, job: RowJob, plan: Plan, collector: Collector[S_co], progress: Progress) -> S_co:
    ending: dict[str, Any] = {"complete": True}
    request = job.model_dump(mode="json")
    try:
        run_worker(target, request, patience_s=plan.patience_s, progress=progress, receive=collector.receive)
    except (KeyboardInterrupt, WtkError) as error:
        if collector.result() is None:
            raise
        ending = {"failure": str(error)} if isinstance(error, WtkError) else {}
    study = collector.result()
    assert study
    return study.model_copy(update=ending)
