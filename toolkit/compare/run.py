"""`wtk compare`: one row at a time, each in its own process, with the report saved after each."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from toolkit.accuracy.matching import floors
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.analysis.assessment import assess
from toolkit.compare.accuracy import AccuracyCheck
from toolkit.compare.load_worker import LoadJob, measure_load
from toolkit.compare.reference_worker import Reference, produce_reference
from toolkit.compare.rows import Request, plan_rows, to_measure, what_runs
from toolkit.compare.worker import CompareJob, measure_row, measure_start, measure_traffic
from toolkit.compare.worst_images import WorstImages
from toolkit.engine.run import build_engine
from toolkit.errors import BadInput, Unavailable, WtkError
from toolkit.images.finding import find_images
from toolkit.measure import inputs, telemetry
from toolkit.measure.environment import describe_machine, describe_model
from toolkit.measure.sampling import REPLAY_CALLS
from toolkit.measure.stopwatch import first_start_of_all
from toolkit.package.folder import Package, open_package
from toolkit.package.manifest import Cold
from toolkit.records.formatting import device, outcome
from toolkit.records.reader import earlier_report, refuse_foreign_report, save
from toolkit.records.schema import Inputs, Load, Neighbours, Replayed, Report, Row, RowKey, Settings, Verdict
from toolkit.runtime.choice import refuse_unbatched
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.progress import Progress, prefixed, silent
from toolkit.system.scratch import scratch_folder
from toolkit.system.subprocesses import WorkerFailed, run_worker

log = logging.getLogger(__name__)

T = TypeVar("T")

_UNFINISHED = "The run was interrupted before this configuration."


@dataclass(frozen=True)
class _Run:
    """What the rows of one comparison share."""

    request: Request
    job: CompareJob
    scratch: Path
    check: AccuracyCheck
    worst: WorstImages
    settings: Settings
    progress: Progress


def compare(package: Package, request: Request, path: Path, progress: Progress = silent) -> Iterator[Report]:
    """Yields the report each time that it has been saved to `path`; the last one is complete."""
    refuse_foreign_report(path)
    refuse_unbatched(package)
    for precision in request.precisions or package.manifest.graphs:
        for each in package.split():
            each.onnx(precision)
    if request.arrivals and request.arrivals.input != "array" and not package.manifest.canvas:
        raise BadInput(
            f"{package.folder} takes no images, so --rate has no files to send. Add --input array."
        )
    planned = plan_rows(package, request)
    todo = to_measure(planned, request)
    if not todo:
        raise Unavailable(f"No configuration can run. {' '.join(dict.fromkeys(map(str, planned.values())))}")
    rows = {
        key: Row(**dict(key), status="skipped", reason=reason or _UNFINISHED)
        for key, reason in planned.items()
    } | {row.key: row for row in request.settled}
    images = tuple(str(image.resolve()) for image in find_images(request.images))
    truth = GroundTruth(request.annotations, package.manifest) if request.annotations else None
    earlier = _earlier_verdict(path, package, request)

    with scratch_folder() as scratch:
        digest = inputs.write_pool(scratch / "pool.npz", package.manifest, images, request.batches[-1])
        job = CompareJob(
            folder=package.folder,
            row=todo[0],
            batches=request.batches,
            onnx_sha256=package.manifest.onnx_sha256,
            pool=scratch / "pool.npz",
            images=images,
            results=scratch / "reference",
            threshold=request.threshold,
            quick=request.quick,
        )
        reference = _reference(job, request, prefixed(progress, "reference"))
        check = AccuracyCheck(package.manifest, reference.results, truth, request.threshold)
        worst = WorstImages(images, package.manifest.labels, request.pictures)
        job = replace(job, from_source=reference.from_source, results=scratch / "results")
        run = _Run(request, job, scratch, check, worst, _settings(request), progress)
        report = Report(
            environment=describe_machine(),
            model=describe_model(package),
            settings=run.settings,
            inputs=Inputs(
                count=len(images),
                sha256=digest,
                reference=reference.name,
                annotated=len(request.annotations.boxes) if request.annotations else 0,
                reference_map=check.reference_map,
                source_map=check.map(reference.source_results),
                source=reference.source,
                size_mix=inputs.size_mix(package.manifest, images),
            ),
            command=request.command,
            verdict=earlier,
            rows=(),
            complete=False,
        )
        for done, key in enumerate(todo, 1):
            rows[key] = _row(run, key, f"{done}/{len(todo)} {key.name}")
            results = {"rows": tuple(rows.values()), "pictures": worst.pictures()}
            assessed = assess(report.model_copy(update={**results, "complete": done == len(todo)}))
            save(path, assessed)
            yield assessed


def _earlier_verdict(path: Path, package: Package, request: Request) -> Verdict:
    report, gpu = earlier_report(path, package), probe()[0]
    if report is None or report.settings.device != request.device:
        return Verdict()
    return report.verdict if request.device == "cpu" or (gpu and device(report) == gpu.name) else Verdict()


def _settings(request: Request) -> Settings:
    traffic, most = request.traffic, REPLAY_CALLS[request.quick]
    return Settings(
        batches=request.batches,
        device=request.device,
        threshold=request.threshold,
        quick=request.quick,
        floors=floors(request.min_matched),
        max_map_drop=request.max_map_drop,
        budgets=request.budgets,
        arrivals=request.arrivals,
        traffic=Replayed(name=traffic.name, calls=traffic.calls, sizes=traffic.replay(most))
        if traffic
        else None,
    )


def _reference(job: CompareJob, request: Request, progress: Progress) -> Reference:
    try:
        reference = run_worker(produce_reference, job, progress, request.patience_s)
    except WorkerFailed as error:
        log.warning("No result can be verified, because the reference failed: %s", error)
        return Reference("no reference", from_source=False, results=None)
    if reference.source_failure:
        log.warning("What the canvas costs the model is not measured, since %s", reference.source_failure)
    return reference


def _row(run: _Run, key: RowKey, title: str) -> Row:
    try:
        row = _measure(run, key, prefixed(run.progress, title))
    except WtkError as error:
        row = Row(
            **dict(key), status="skipped" if isinstance(error, Unavailable) else "failed", reason=str(error)
        )
    log.info("%s: %s", title, outcome(row))
    return row


def _measure(run: _Run, key: RowKey, progress: Progress) -> Row:
    request, gpu = run.request, probe()[0] if key.device == "cuda" else None
    first_start = _ensure_engine(run, key, progress) if key.backend == "trt" else None
    # The driver's compile cache starts empty for the first start, and the restart inherits it.
    env = {} if request.quick else {"CUDA_CACHE_PATH": str(run.scratch / key.name.replace(" ", "-"))}

    def work(measure: Callable[[CompareJob, Progress], T], job: CompareJob) -> T:
        job = replace(job, gpu_uuid=gpu.uuid, gpu_used_mb=telemetry.used_mb(gpu.uuid)) if gpu else job
        return run_worker(measure, replace(job, row=key), progress, request.patience_s, env)

    before = telemetry.other_processes(gpu.uuid) if gpu else []
    if not request.quick:
        started = work(measure_start, replace(run.job, use_cache=first_start is not None))
        first_start = first_start or started
    row, calls = work(measure_row, run.job), run.settings.traffic.sizes if run.settings.traffic else ()
    replay = work(measure_traffic, replace(run.job, traffic=calls)) if calls else None
    load = _load(run, row, progress, env) if key.mode == "tuned" else ()
    accuracy = run.check.accuracy(run.job.results, functools.partial(run.worst.offer, key))
    others = max(before, telemetry.other_processes(gpu.uuid) if gpu else [], key=len)
    return row.model_copy(
        update={
            "runs": what_runs(open_package(run.job.folder), key, run.job.from_source),
            "first_start": first_start,
            "accuracy": accuracy,
            "replay": replay,
            "load": load,
            "neighbours": Neighbours(count=len(others), memory_mb=sum(others)) if others else None,
        }
    )


def _load(run: _Run, row: Row, progress: Progress, env: dict[str, str]) -> tuple[Load, ...]:
    request, shared = (
        run.request,
        ("folder", "batches", "onnx_sha256", "pool", "images", "threshold", "quick"),
    )
    if request.arrivals is None:
        return ()
    job = LoadJob(
        **{name: getattr(run.job, name) for name in shared},
        row=row.key,
        arrivals=request.arrivals,
        limit_ms=request.budgets.p99_ms,
        capacity=max(times.images_per_s for times in row.batches),
    )
    return run_worker(measure_load, job, progress, request.patience_s, env)


def _ensure_engine(run: _Run, key: RowKey, progress: Progress) -> Cold | None:
    """Build what is missing or stale. Returns the build's own first start, if it is this row's too."""
    folder, batches = run.job.folder, run.request.batches
    package = open_package(folder)
    earlier = package.manifest.engine(key.precision, key.mode)
    if earlier and key.mode == "tuned":
        # A comparison must not narrow an engine that is already deployed.
        batches = tuple(sorted({*batches, *earlier.batches}))
    demand = run.request.demand if key.mode == "tuned" else None
    engine, *others = (
        build_engine(folder, key.precision, batches, key.mode, progress, run.request.patience_s, demand, at)[
            0
        ]
        for at in range(len(package.split()))
    )
    # Compiling every kernel again, only to time it, would take minutes.
    same_start = engine.batches[-1] == run.request.batches[-1] and engine.gpu == probe()[0]
    if not same_start:
        return None
    return first_start_of_all([each.first_start for each in (engine, *others)])
