"""One row's workers, in turn. Nothing else runs meanwhile."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from toolkit.compare.leader import beats
from toolkit.compare.load_worker import LoadJob, measure_load
from toolkit.compare.picture_worker import measure_pictures
from toolkit.compare.preparation import Built, EngineSupply
from toolkit.compare.rows import Request, Scope, what_runs
from toolkit.compare.worker import CompareJob, measure_row, measure_start, measure_traffic
from toolkit.errors import Unavailable, WtkError
from toolkit.measure import inputs, telemetry
from toolkit.measure.stopwatch import first_start_of_all
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import Package
from toolkit.package.manifest import Cold, Compilation, Engine
from toolkit.records.schema import Load, Neighbours, Row, RowKey
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.privacy import shareable
from toolkit.system.progress import Progress
from toolkit.system.subprocesses import run_worker

T = TypeVar("T")


@dataclass(frozen=True)
class Shared:
    """What the rows of one comparison share."""

    request: Request
    job: CompareJob
    scratch: Path
    engines: EngineSupply
    timeline: Timeline
    glance: Scope
    glance_places: tuple[int, ...] | None  # of the images that go to its input size, if there are several

    @property
    def whole(self) -> Scope:
        return Scope(self.request.batches)

    def results(self, row: RowKey) -> Path:
        return self.scratch / f"{row.name}.results"


class RowRun:
    def __init__(self, shared: Shared, key: RowKey, progress: Progress) -> None:
        self._shared, self._request, self._key, self._progress = shared, shared.request, key, progress
        self._gpu = probe()[0] if key.device == "cuda" else None
        self._env: dict[str, str] = {}
        self._others_before: list[int] = []

    def measure(self, scope: Scope, leader: Row | None) -> Row:
        """All but its accuracy, for which it leaves its detections in `results`.

        If a glance leaves it a chance against the leader, it is measured whole.
        """
        timeline = self._shared.timeline
        started_s, self._others_before = timeline.now(), self._others()
        try:
            row = self._measure(scope)
            if scope.is_glance and leader and row.mode == "tuned":
                if beats(leader, row, self._request.budgets.p99_ms):
                    row = row.model_copy(update={"beaten_by": leader.key})
                else:
                    row = self._measure(scope := self._shared.whole)
            return self._completed(row, scope)
        except WtkError as error:
            status = "skipped" if isinstance(error, Unavailable) else "failed"
            return Row.model_validate({**dict(self._key), "status": status, "reason": shareable(str(error))})
        finally:
            timeline.add(self._key.name, "row", started_s)

    def _measure(self, scope: Scope) -> Row:
        built = self._shared.engines.of((self._key, scope), self._progress) if self._key.needs_build else []
        engines, job = [each.engine for each in built], self._job(scope, built)
        first_start, compilation = self._start_of_build(engines, scope), _compilation(engines)
        compiles = any(each.library == "tensorrt-rtx" for each in engines)
        if job.protocol.empty_caches and (job.protocol.recompiles or not compiles):
            # This start fills a driver's cache of its own, and the restart inherits it.
            self._env = {"CUDA_CACHE_PATH": str(self._shared.scratch / self._key.name.replace(" ", "-"))}
            started = self._work(measure_start, replace(job, use_cache=first_start is not None))
            first_start, compilation = first_start or started, None
        row, package = self._work(measure_pictures if job.tiles else measure_row, job), job.open()
        hashes = (
            [job.given.sha256] if job.given else [each.engine.plan.sha256 for each in built if not each.aside]
        )
        return row.model_copy(
            update={
                "runs": what_runs(package, self._key, engines, job.from_source),
                "notes": tuple(map(shareable, row.notes)),
                "first_start": first_start,
                "compilation": compilation,
                "engines_sha256": tuple(hashes),
                "cut_short": scope.batches if scope.is_glance else (),
                "partial": scope.is_partial,
                "only_size": None if scope.variant is None else package.manifest.sizes[scope.variant],
            }
        )

    def _job(self, scope: Scope, built: Sequence[Built] = ()) -> CompareJob:
        shared, uuid = self._shared, self._gpu.uuid if self._gpu else None
        job = replace(
            shared.job, row=self._key, batches=scope.batches, results=shared.results(self._key), gpu_uuid=uuid
        )
        job = replace(job, given=self._request.given(self._key))
        if scope.is_glance:
            job = replace(job, protocol=job.protocol.for_glance())
        if not scope.is_partial:
            return job
        package = job.open()
        part = package.only(variant := package.manifest.variants[scope.variant or 0])
        if built and (aside := built[0].aside):
            part = Package(aside, part.manifest).only(variant.with_engines([built[0].engine]))
        if shared.glance_places is not None:
            images = tuple(job.images[place] for place in shared.glance_places)
            job = replace(job, images=images, pool=shared.scratch / "glance.npz")
            if not job.pool.exists():
                inputs.write_pool(job.pool, part.manifest, images, scope.batches[-1])
        return replace(job, part=part)

    def _work(self, measure: Callable[[CompareJob, Progress], T], job: CompareJob) -> T:
        self._neighbours()  # so that the last worker's memory is not taken for the baseline
        job = replace(job, gpu_used_mb=telemetry.used_mb(self._gpu.uuid) if self._gpu else None)
        return run_worker(measure, job, self._progress, self._request.patience_s, self._env)

    def _completed(self, row: Row, scope: Scope) -> Row:
        replay = self._work(measure_traffic, self._job(scope)) if self._request.traffic else None
        load = self._load(row) if row.mode == "tuned" else ()
        others = self._neighbours()
        neighbours = Neighbours(count=len(others), memory_mb=sum(others)) if others else None
        return row.model_copy(update={"replay": replay, "load": load, "neighbours": neighbours})

    def _others(self) -> list[int]:
        return telemetry.other_processes(self._gpu.uuid) if self._gpu else []

    def _neighbours(self) -> list[int]:
        """NVML may list a worker for a moment after its end, which the next one must not meet either."""
        before, deadline = self._others_before, time.monotonic() + 1
        while len(after := self._others()) > len(before) and time.monotonic() < deadline:
            time.sleep(0.02)
        return max(before, after, key=len)

    def _start_of_build(self, engines: Sequence[Engine], scope: Scope) -> Cold | None:
        """The build's own first start, if it is this row's too. Compiling it all again would take minutes."""
        if engines and (engines[0].batches[-1], engines[0].gpu) == (scope.batches[-1], self._gpu):
            return first_start_of_all([each.first_start for each in engines])
        return None

    def _load(self, row: Row) -> tuple[Load, ...]:
        request, protocol = self._request, self._request.protocol
        if request.arrivals is None:
            return ()
        shared = "folder", "batches", "onnx_sha256", "pool", "images", "threshold"
        job = LoadJob(
            **{name: getattr(self._shared.job, name) for name in shared},
            row=row.key,
            arrivals=request.arrivals,
            clip=request.clip,
            tiling=request.tiles.tiling if request.tiles else None,
            length=protocol.trial if request.arrivals.rate else protocol.search_trial,
            limit_ms=request.budgets.p99_ms,
            capacity=max(times.images_per_s for times in row.batches),
        )
        return run_worker(measure_load, job, self._progress, request.patience_s, self._env)


def _compilation(engines: Sequence[Engine]) -> Compilation | None:
    """The input sizes were compiled at the same time."""
    if not (each := [engine.compilation for engine in engines if engine.compilation]):
        return None
    return Compilation(seconds=max(one.seconds for one in each), processes=sum(one.processes for one in each))
