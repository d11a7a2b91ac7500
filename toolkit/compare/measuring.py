"""One row's workers, in turn. Only one row at a time has the GPU."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from toolkit.compare.leader import Leader
from toolkit.compare.load_worker import LoadJob, measure_load
from toolkit.compare.preparation import Engines
from toolkit.compare.rows import Request, what_runs
from toolkit.compare.worker import CompareJob, Turn, measure_row, measure_start, measure_traffic
from toolkit.errors import Unavailable, WtkError
from toolkit.measure import telemetry
from toolkit.measure.stopwatch import first_start_of_all
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import open_package
from toolkit.package.manifest import Cold, Compilation, Engine
from toolkit.records.schema import Load, Neighbours, Row, RowKey
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.progress import Progress
from toolkit.system.subprocesses import run_worker

T = TypeVar("T")

_RETIMED_S = 30  # the driver may have been compiling, which a restart would not repeat


@dataclass(frozen=True)
class Shared:
    """What the rows of one comparison share."""

    request: Request
    job: CompareJob
    scratch: Path
    engines: Engines
    timeline: Timeline

    def results(self, row: RowKey) -> Path:
        return self.scratch / f"{row.name}.results"


class RowRun:
    """`wait_for_turn` returns once the row before has ended, with the best row so far."""

    def __init__(self, shared: Shared, key: RowKey, wait_for_turn: Callable[[], Leader | None]) -> None:
        self._shared, self._request, self._key = shared, shared.request, key
        self._gpu = probe()[0] if key.device == "cuda" else None
        uuid = self._gpu.uuid if self._gpu else None
        self._job = replace(shared.job, row=key, results=shared.results(key), gpu_uuid=uuid)
        self._empty_cache = {"CUDA_CACHE_PATH": str(shared.scratch / key.name.replace(" ", "-"))}
        # With --thorough, the first start fills a driver's cache of its own, and the restart inherits it.
        self._env = self._empty_cache if shared.request.thorough else {}
        self._wait_for_turn = wait_for_turn
        self._others_before: list[int] | None = None

    def measure(self, progress: Progress) -> Row:
        """All but its accuracy, for which it leaves its detections in `results`."""
        started_s = self._shared.timeline.now()
        try:
            return self._measure(progress)
        except WtkError as error:
            status = "skipped" if isinstance(error, Unavailable) else "failed"
            return Row.model_validate({**dict(self._key), "status": status, "reason": str(error)})
        finally:
            self._wait_for_turn()  # even after a failure, or the next row would start during the one before
            timeline = self._shared.timeline
            timeline.add(self._key.name, "row", max(started_s, timeline.last_end_s))

    def _others(self) -> list[int]:
        return telemetry.other_processes(self._gpu.uuid) if self._gpu else []

    def _neighbours(self) -> list[int]:
        """NVML may list a worker for a moment after its end, which the next row must not meet either."""
        before, deadline = self._others_before or [], time.monotonic() + 1
        while len(after := self._others()) > len(before) and time.monotonic() < deadline:
            time.sleep(0.02)
        return max(before, after, key=len)

    def _turn(self) -> Turn:
        leader = self._wait_for_turn()
        # A later worker of this row could meet the remains of an earlier one.
        self._others_before = self._others() if self._others_before is None else self._others_before
        return Turn(telemetry.used_mb(self._gpu.uuid) if self._gpu else None, leader)

    def _measure(self, progress: Progress) -> Row:
        request, key, job = self._request, self._key, self._job

        def work(measure: Callable[[CompareJob, Progress], T], job: CompareJob, env: dict[str, str]) -> T:
            return run_worker(measure, job, progress, request.patience_s, env, self._turn)

        engines: Sequence[Engine] = ()
        if key.backend == "trt":
            self._wait_for_turn()
            engines = self._shared.engines.of(key, progress)
        first_start, compilation = self._start_of_build(engines), _compilation(engines)
        if request.thorough:
            started = work(measure_start, replace(job, use_cache=first_start is not None), self._env)
            first_start, compilation = first_start or started, None
        row = work(measure_row, job, self._env)
        cold, is_beaten = row.cold, row.cut_short == request.batches
        if cold and request.is_adaptive:
            if self._gpu and cold.ready_s > min(_RETIMED_S, request.budgets.cold_start_s or _RETIMED_S):
                cold, earlier = work(measure_start, job, {}), cold
                first_start = first_start or (earlier if earlier.ready_s > 2 * cold.ready_s else None)
            compiles = any(each.library == "tensorrt-rtx" for each in engines)  # for minutes
            if not (first_start or is_beaten or compiles):
                first_start = work(measure_start, replace(job, use_cache=False), self._empty_cache)
                if cold.ready_s > 1.25 * first_start.ready_s:  # it had to read its libraries from the disk
                    cold = work(measure_start, job, {})
        replay = work(measure_traffic, job, self._env) if job.traffic else None
        load = self._load(row, progress) if key.mode == "tuned" else ()
        others = self._neighbours()
        return row.model_copy(
            update={
                "runs": what_runs(open_package(job.folder), key, job.from_source),
                "cold": cold,
                "first_start": first_start,
                "compilation": compilation,
                "engines_sha256": tuple(each.plan.sha256 for each in engines),
                "replay": replay,
                "load": load,
                "neighbours": Neighbours(count=len(others), memory_mb=sum(others)) if others else None,
            }
        )

    def _start_of_build(self, engines: Sequence[Engine]) -> Cold | None:
        """The build's own first start, if it is this row's too. Compiling it all again would take minutes."""
        if engines and (engines[0].batches[-1], engines[0].gpu) == (self._request.batches[-1], self._gpu):
            return first_start_of_all([each.first_start for each in engines])
        return None

    def _load(self, row: Row, progress: Progress) -> tuple[Load, ...]:
        request = self._request
        if request.arrivals is None:
            return ()
        shared = "folder", "batches", "onnx_sha256", "pool", "images", "threshold", "quick"
        job = LoadJob(
            **{name: getattr(self._job, name) for name in shared},
            row=row.key,
            arrivals=request.arrivals,
            limit_ms=request.budgets.p99_ms,
            capacity=max(times.images_per_s for times in row.batches),
        )
        return run_worker(measure_load, job, progress, request.patience_s, self._env)


def _compilation(engines: Sequence[Engine]) -> Compilation | None:
    """The input sizes were compiled at the same time."""
    if not (each := [engine.compilation for engine in engines if engine.compilation]):
        return None
    return Compilation(seconds=max(one.seconds for one in each), processes=sum(one.processes for one in each))
