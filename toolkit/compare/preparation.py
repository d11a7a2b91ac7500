"""The engines that rows need. Building is not timed, so it goes on side by side where there is room."""

import functools
import logging
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from toolkit.compare.rows import Request, Scope
from toolkit.engine.making import TIMINGS, BuildOrder, Making
from toolkit.engine.run import build_held, estimate, is_built, keep_timings, slow_build_s
from toolkit.errors import CheckFailed, Unavailable, WtkError
from toolkit.measure import telemetry
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import editing, open_package
from toolkit.package.manifest import Engine
from toolkit.records.schema import RowKey
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.progress import Progress, prefixed
from toolkit.system.tasks import WorkerGroup
from toolkit.system.threads import cores

log = logging.getLogger(__name__)

_GPU_MB, _HOST_MB = 4000, 3000  # generous, for a process that builds an engine or compiles its kernels

Need = tuple[RowKey, Scope]


def count_processes(request: Request) -> int:
    """How many untimed ones may run at once."""
    gpu = probe()[0]
    if not request.protocol.side_by_side or request.device == "cpu" or gpu is None:
        return 1  # on the CPU, the reference uses every core
    gpu_mb = gpu.memory_mb - (telemetry.used_mb(gpu.uuid) or 0)
    host_mb = psutil.virtual_memory().available >> 20
    # A few more than the cores, since sharing those is quicker than a second round.
    return max(1, min(cores() + cores() // 4, gpu_mb // _GPU_MB, host_mb // _HOST_MB))


def _usable(making: Making) -> int:
    """Processes: one for the plan, and one for each profile's kernels."""
    return 1 + (len(making.profiles) if making.order.mode == "tuned" else 0)


@dataclass(frozen=True)
class Built:
    engine: Engine
    aside: Path | None = None  # its folder, if that is not the package


class EngineSupply:
    """Builds what is missing or stale, once. A partial row's engine is kept out of the package."""

    def __init__(self, folder: Path, scratch: Path, request: Request, timeline: Timeline) -> None:
        self._folder, self._scratch, self._request, self._timeline = folder, scratch, request, timeline
        self._built: dict[Need, list[Built] | WtkError] = {}
        self._tried_together: set[Need] = set()

    def of(self, need: Need, progress: Progress) -> list[Built]:
        """For each input size in its scope. Call it while nothing else uses the GPU."""
        self.build_together([need], count_processes(self._request), progress)
        if need not in self._built:
            with editing(self._folder) as staging:
                self._built[need] = [
                    self._build(staging, need, each, progress) for each in self._orders(need)
                ]
        if isinstance(built := self._built[need], WtkError):
            raise built
        return built

    def announce(self, needs: Sequence[Need]) -> None:
        with suppress(WtkError):  # its row will say why
            if duration := estimate([each for need in needs for each in self._makings(need)]):
                log.info("%s", duration)

    def slow_build_s(self, need: Need) -> float:
        with suppress(WtkError):
            return slow_build_s(self._makings(need))
        return 0

    def shareable(self, needs: Sequence[Need], processes: int) -> list[Need]:
        """Those whose engines are still to be built, as far as so many processes can do that at once.

        TensorRT itself times kernels on the GPU as it builds, so only TensorRT-RTX shares it.
        """
        chosen: list[Need] = []
        if processes < 2:
            return chosen
        for need in (need for need in needs if need not in self._built.keys() | self._tried_together):
            with suppress(WtkError):  # its row will say why
                makings = self._makings(need)
                if all(each.library.compiles_at_load for each in makings) and len(makings) <= processes:
                    chosen.append(need)
                    processes -= len(makings)
        return chosen

    def fit_at_once(self, needs: Sequence[Need], processes: int) -> bool:
        """Whether each of their engines could have every process that it can use."""
        with suppress(WtkError):  # its row will say why
            return sum(_usable(each) for need in needs for each in self._makings(need)) <= processes
        return False

    def build_together(self, needs: Sequence[Need], processes: int, progress: Progress) -> None:
        """Those that there is room for. Each other one waits for its row."""
        if not (needs := self.shareable(needs, processes)):
            return
        self._tried_together.update(needs)
        makings = {need: self._makings(need) for need in needs}
        # A plain engine takes seconds and compiles nothing, so it leaves its process to the others.
        compiling = [makings[row, scope] for row, scope in needs if row.mode == "tuned"]
        share = (
            processes if self.fit_at_once(needs, processes) else processes // max(1, sum(map(len, compiling)))
        )
        with editing(self._folder) as staging, WorkerGroup(progress) as tasks:
            started = {
                need: [
                    tasks.start(
                        functools.partial(self._build, staging, need, replace(each.order, processes=share))
                    )
                    for each in makings[need]
                ]
                for need in needs
            }
            for need, futures in started.items():
                wait(futures)  # all of them, before a failure is passed on
                try:
                    self._built[need] = [future.result() for future in futures]
                except (CheckFailed, Unavailable) as error:
                    self._built[need] = error
                except WtkError as error:  # perhaps for want of memory
                    log.info("The engine for %s will be tried again alone: %s", need[0].name, error)

    def _makings(self, need: Need) -> list[Making]:
        return [Making(open_package(self._folder), order) for order in self._orders(need)]

    def _orders(self, need: Need) -> list[BuildOrder]:
        (row, scope), package = need, open_package(self._folder)
        assert row.mode != "given"
        batches, demand = self._request.batches, self._request.demand if row.mode == "tuned" else None
        if row.mode == "tuned":
            # A comparison must not narrow an engine that is already deployed.
            deployed = (size for each in package.manifest.engines(row.precision) for size in each.batches)
            batches = tuple(sorted({*batches, *deployed}))
        orders = [
            BuildOrder(row.precision, batches, row.mode, demand, at)
            for at in range(len(package.manifest.variants))
        ]
        if not scope.is_partial:
            return orders
        order = orders[scope.variant or 0]
        return [order if is_built(Making(package, order)) else replace(order, batches=scope.batches)]

    def _build(self, staging: Path, need: Need, order: BuildOrder, progress: Progress) -> Built:
        (row, scope), start_s = need, self._timeline.now()
        own, patience_s = Path(tempfile.mkdtemp(dir=staging)), self._request.patience_s
        told = prefixed(progress, f"{row.precision} {row.mode} engine")
        making = Making(open_package(self._folder), order) if scope.is_partial else None
        if making and not is_built(making):
            aside = Path(tempfile.mkdtemp(dir=self._scratch))
            built, is_new = Built(making.make(aside, told, patience_s), aside), True
            if making.timing_cache(aside):
                shutil.move(aside / TIMINGS, own)
                keep_timings(making, own)
        else:
            engine, is_new = build_held(self._folder, own, order, told, patience_s)
            built = Built(engine)
        if is_new:
            self._timeline.add(built.engine.plan.file, "engine", start_s)
        return built
