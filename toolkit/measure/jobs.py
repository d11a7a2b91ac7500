"""What every measuring worker is told, and how it loads its detector."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.package.folder import Package, open_package
from toolkit.package.literals import Precision
from toolkit.records.schema import RowKey
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.choice import Choice
from toolkit.runtime.detector import Detector
from toolkit.runtime.loading import open_backend, warm_detector
from toolkit.system.progress import Progress


@dataclass(frozen=True, kw_only=True)
class RowJob:
    folder: Path
    row: RowKey
    batches: tuple[int, ...]
    onnx_sha256: dict[Precision, str]  # the export that the report will name

    def open(self) -> Package:
        package = open_package(self.folder)
        if self.onnx_sha256 != package.manifest.onnx_sha256:
            raise BadInput(f"{self.folder} was exported again during this run. Run it again.")
        return package

    @property
    def choice(self) -> Choice:
        return Choice(self.row.backend, self.row.precision, self.row.device, self.batches[-1])


def open_tuned(job: RowJob, progress: Progress) -> tuple[Detector, Backends]:
    """What `toolkit.load` gives, warm at the job's sizes alone."""
    progress("loading")
    package = job.open()
    runner = open_backend(package, job.choice)
    return warm_detector(runner, package, job.choice, progress, job.batches), runner
