"""`wtk compare`: one row at a time, each in its own process, with the report saved after each."""

import functools
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.accuracy.matching import floors
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.analysis.assessment import assess
from toolkit.compare.accuracy import Judge
from toolkit.compare.rows import Request, plan_rows, to_measure, what_runs
from toolkit.compare.worker import Job
from toolkit.compare.worst_images import Gallery
from toolkit.engine.run import build_engine
from toolkit.errors import BadInput, Unavailable, WtkError
from toolkit.images.finding import find_images
from toolkit.measure import inputs, telemetry
from toolkit.measure.environment import describe_run
from toolkit.measure.sampling import REPLAY_CALLS
from toolkit.package.folder import Package, open_package
from toolkit.package.formats import read_own_json
from toolkit.package.manifest import Cold
from toolkit.records import statistics
from toolkit.records.formatting import outcome
from toolkit.records.schema import (
    FORMAT,
    Inputs,
    Neighbours,
    Replayed,
    Report,
    Row,
    RowKey,
    Settings,
    Verdict,
)
from toolkit.runtime.choice import refuse_unbatched, report_mismatch
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.files import write_atomic
from toolkit.system.progress import Progress, prefixed, silent
from toolkit.system.subprocesses import WorkerFailed, run_worker

log = logging.getLogger(__name__)

_UNFINISHED = "The run was interrupted before this row."


@dataclass(frozen=True)
class _Run:
    """What the rows of one comparison share."""

    request: Request
    job: Job
    scratch: Path
    judge: Judge
    gallery: Gallery
    settings: Settings
    progress: Progress


def refuse_foreign_report(path: Path) -> None:
    if (path.exists() or path.is_symlink()) and read_own_json(path) is None:
        raise BadInput(f"{path} exists and wtk did not make it. Move it away, or give -o another folder.")


def compare(package: Package, request: Request, path: Path, progress: Progress = silent) -> Iterator[Report]:
    """Yields the report each time that it has been saved to `path`; the last one is complete."""
    refuse_foreign_report(path)
    refuse_unbatched(package)
    for precision in request.precisions or package.manifest.graphs:
        package.onnx(precision)
    planned = plan_rows(package, request)
    todo = to_measure(planned, request)
    if not todo:
        raise Unavailable(f"No row can run. {' '.join(dict.fromkeys(map(str, planned.values())))}")
    rows = {
        key: Row(**dict(key), status="skipped", reason=reason or _UNFINISHED)
        for key, reason in planned.items()
    } | {row.key: row for row in request.settled}
    images = tuple(str(image.resolve()) for image in find_images(request.images))
    truth = GroundTruth(request.annotations, package.manifest) if request.annotations else None
    earlier = _earlier_verdict(path, package, request)
    path.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="wtk-") as folder:
        scratch = Path(folder)
        digest = inputs.write_pool(scratch / "pool.npy", package.manifest, images, request.batches[-1])
        job = Job(
            folder=package.folder,
            row=todo[0],
            batches=request.batches,
            onnx_sha256=package.manifest.onnx_sha256,
            pool=scratch / "pool.npy",
            images=images,
            results=scratch / "reference",
            threshold=request.threshold,
            quick=request.quick,
        )
        reference = _reference(job, request, prefixed(progress, "reference"))
        update = {"from_source": reference["from_source"], "results": scratch / "results"}
        judge = Judge(package.manifest, reference["path"], truth, request.threshold)
        gallery = Gallery(images, package.manifest.labels, request.pictures)
        run = _Run(
            request, job.model_copy(update=update), scratch, judge, gallery, _settings(request), progress
        )
        used = Inputs(
            count=len(images),
            sha256=digest,
            reference=reference["name"],
            annotated=len(request.annotations.boxes) if request.annotations else 0,
            reference_map=judge.reference_map,
        )
        facts = {
            **describe_run(package),
            "settings": run.settings,
            "inputs": used,
            "command": request.command,
        }
        for done, key in enumerate(todo, 1):
            rows[key] = _row(run, key, f"{done}/{len(todo)} {key.name}")
            complete = done == len(todo)
            results = {"rows": tuple(rows.values()), "pictures": gallery.pictures()}
            report = assess(Report(**facts, **results, complete=complete, verdict=earlier))
            write_atomic(path, report.model_dump_json().encode())
            yield report


def _earlier_verdict(path: Path, package: Package, request: Request) -> Verdict:
    report = read_own_json(path)
    if report and report.get("format") == FORMAT and not report_mismatch(report, package, request.device):
        return Verdict.model_validate(report["verdict"])
    return Verdict()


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
        traffic=Replayed(name=traffic.name, calls=traffic.calls, sizes=traffic.replay(most))
        if traffic
        else None,
    )


def _reference(job: Job, request: Request, progress: Progress) -> dict[str, Any]:
    target = "toolkit.compare.reference_worker:produce_reference"
    try:
        made = run_worker(
            target, job.model_dump(mode="json"), patience_s=request.patience_s, progress=progress
        )
    except WorkerFailed as error:
        log.warning("No row can be verified, because the reference failed: %s", error)
        return {"name": "no reference", "from_source": False, "path": None}
    return {**made, "path": job.results}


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

    def work(**changes: Any) -> dict[str, Any]:
        if gpu:
            changes |= {"gpu_uuid": gpu.uuid, "gpu_used_mb": telemetry.used_mb(gpu.uuid)}
        job = run.job.model_copy(update={"row": key, **changes}).model_dump(mode="json")
        target = "toolkit.compare.worker:measure_row"
        return run_worker(target, job, patience_s=request.patience_s, progress=progress, env=env)

    before = telemetry.other_processes(gpu.uuid) if gpu else []
    if not request.quick:
        started = Cold(**work(start_only=True, use_cache=first_start is not None)["cold"])
        first_start = first_start or started
    raw, package = work(), open_package(run.job.folder)
    calls = run.settings.traffic.sizes if run.settings.traffic else ()
    replay = statistics.replay(calls, work(replay=calls)["replay"]) if calls else None
    accuracy = run.judge.accuracy(run.job.results, functools.partial(run.gallery.offer, key))
    others = max(before, telemetry.other_processes(gpu.uuid) if gpu else [], key=len)
    return Row(
        **dict(key),
        status="ok",
        runs=what_runs(package, key, run.job.from_source),
        notes=raw["notes"],
        cold=raw["cold"],
        first_start=first_start,
        accuracy=accuracy,
        gpu_memory=raw["memory"],
        batches=tuple(statistics.batch_times(**batch) for batch in raw["batches"]),
        rotation=statistics.rotation(request.batches, raw["rotation"]),
        replay=replay,
        cpu_operators=raw["cpu_operators"],
        neighbours=Neighbours(count=len(others), memory_mb=sum(others)) if others else None,
    )


def _ensure_engine(run: _Run, key: RowKey, progress: Progress) -> Cold | None:
    """Build what is missing or stale. Returns the build's own first start, if it is this row's too."""
    folder, batches = run.job.folder, run.request.batches
    earlier = open_package(folder).manifest.engine(key.precision, key.mode)
    if earlier and key.mode == "tuned":
        # A comparison must not narrow an engine that is already deployed.
        batches = tuple(sorted({*batches, *earlier.batches}))
    demand = run.request.demand if key.mode == "tuned" else None
    engine, _ = build_engine(
        folder, key.precision, batches, key.mode, progress, run.request.patience_s, demand
    )
    # Compiling every kernel again, only to time it, would take minutes.
    same_start = engine.batches[-1] == run.request.batches[-1] and engine.gpu == probe()[0]
    return engine.first_start if same_start else None
