"""The work before the rows, which is not timed: the reference, the engines and their kernels."""

import functools
import logging
import tempfile
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from toolkit.compare.rows import Request
from toolkit.engine.run import Order, build_held
from toolkit.errors import CheckFailed, Unavailable, WtkError
from toolkit.measure import telemetry
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import Package, editing, open_package
from toolkit.package.manifest import Engine
from toolkit.records.schema import RowKey
from toolkit.runtime.backends import trt_library
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.progress import Progress, prefixed
from toolkit.system.tasks import Tasks
from toolkit.system.threads import cores

log = logging.getLogger(__name__)

SPARE_CORES = 12  # the upload uses 8, and the next row's imports and the report take one each
_GPU_MB, _HOST_MB = 4000, 3000  # generous, for a process that builds an engine or compiles its kernels


@dataclass(frozen=True)
class Room:
    """What may go on side by side on this machine."""

    processes: int = 1  # untimed ones, while nothing is timed
    beside_rows: bool = False  # whether the CPU's work may go on while a row is timed


def find_room(request: Request) -> Room:
    gpu = probe()[0]
    if request.thorough or request.device == "cpu" or gpu is None:
        return Room()  # on the CPU, a row and the reference each use every core
    gpu_mb = gpu.memory_mb - (telemetry.used_mb(gpu.uuid) or 0)
    host_mb = psutil.virtual_memory().available >> 20
    processes = max(1, min(cores(), gpu_mb // _GPU_MB, host_mb // _HOST_MB))
    return Room(processes, cores() >= SPARE_CORES and host_mb >= 4 * _HOST_MB)


class Engines:
    """Builds what is missing or stale, once."""

    def __init__(self, folder: Path, request: Request, timeline: Timeline) -> None:
        self._folder, self._request, self._timeline = folder, request, timeline
        self._built: dict[RowKey, list[Engine] | WtkError] = {}

    def of(self, row: RowKey, progress: Progress) -> list[Engine]:
        """For each input size. Call it while nothing else uses the GPU."""
        if row not in self._built:
            orders = self._orders(open_package(self._folder), row)
            with editing(self._folder) as staging:
                self._built[row] = [self._build(staging, row, order, progress) for order in orders]
        if isinstance(built := self._built[row], WtkError):
            raise built
        return built

    def shareable(self, rows: Sequence[RowKey], processes: int) -> list[RowKey]:
        """Those of the rows whose engines so many processes can build at once.

        TensorRT itself times kernels on the GPU as it builds, so only TensorRT-RTX shares it.
        """
        package, chosen = open_package(self._folder), []
        for row in (row for row in rows if row.backend == "trt"):
            earlier = package.manifest.engine(row.precision, row.mode)
            with suppress(WtkError):  # its row will say why
                library = trt_library.import_library(trt_library.choose(earlier.library if earlier else None))
                chosen += [row] * library.compiles_at_load
        return chosen[: processes // len(package.split())]

    def build_together(self, rows: Sequence[RowKey], processes: int, progress: Progress) -> None:
        package = open_package(self._folder)
        # A plain engine takes seconds and compiles nothing, so it leaves its process to the others.
        share = processes // max(1, sum(row.mode == "tuned" for row in rows) * len(package.split()))
        with editing(self._folder) as staging, Tasks(progress) as tasks:
            started = {
                row: [
                    tasks.start(functools.partial(self._build, staging, row, replace(order, processes=share)))
                    for order in self._orders(package, row)
                ]
                for row in rows
            }
            for row, futures in started.items():
                wait(futures)  # all of them, before a failure is passed on
                try:
                    self._built[row] = [future.result() for future in futures]
                except (CheckFailed, Unavailable) as error:
                    self._built[row] = error
                except WtkError as error:  # perhaps for want of memory
                    log.info("The engine for %s will be tried again alone: %s", row.name, error)

    def _orders(self, package: Package, row: RowKey) -> list[Order]:
        batches, demand = self._request.batches, self._request.demand if row.mode == "tuned" else None
        if row.mode == "tuned" and (earlier := package.manifest.engine(row.precision)):
            # A comparison must not narrow an engine that is already deployed.
            batches = tuple(sorted({*batches, *earlier.batches}))
        return [Order(row.precision, batches, row.mode, demand, at) for at in range(len(package.split()))]

    def _build(self, staging: Path, row: RowKey, order: Order, progress: Progress) -> Engine:
        own, start_s = Path(tempfile.mkdtemp(dir=staging)), self._timeline.now()
        told = prefixed(progress, f"{row.precision} {row.mode} engine")
        engine, is_new = build_held(self._folder, own, order, told, self._request.patience_s)
        if is_new:
            self._timeline.add(engine.plan.file, "engine", start_s)
        return engine
