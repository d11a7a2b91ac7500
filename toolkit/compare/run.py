"""`wtk compare`: what is asked, what an earlier run leaves to do, and the report saved after each row."""

import hashlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from toolkit.accuracy.matching import WEAKEST, floors, weakest_compared
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.analysis.assessment import assess
from toolkit.compare.given.ports import refuse_other_model
from toolkit.compare.measuring import Shared
from toolkit.compare.preparation import EngineSupply
from toolkit.compare.resuming import resumable, with_earlier
from toolkit.compare.rows import Request, glance_scope, plan_rows, to_measure
from toolkit.compare.schedule import measure_rows, prepare
from toolkit.compare.worker import CompareJob
from toolkit.errors import BadInput, Unavailable
from toolkit.images.finding import find_images
from toolkit.measure import inputs
from toolkit.measure.environment import describe_machine, describe_model
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import Package
from toolkit.records.formatting import device
from toolkit.records.reader import earlier_report, refuse_foreign_report, save
from toolkit.records.schema import Inputs, Replayed, Report, Row, RowKey, Settings, Verdict
from toolkit.runtime.choice import refuse_unbatched
from toolkit.runtime.gpu.cuda import probe
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress, silent
from toolkit.system.scratch import scratch_folder

log = logging.getLogger(__name__)

_UNFINISHED = "Not measured yet: the run is still going, or was interrupted."


def compare(
    package: Package,
    request: Request,
    path: Path,
    progress: Progress = silent,
    timeline: Timeline | None = None,
) -> Generator[Report, None, None]:
    """Yields the report each time that it has been saved to `path`; the last one is complete."""
    with prepared(package, request, path, progress, timeline) as measure:
        yield from measure(progress)


@contextmanager
def prepared(
    package: Package,
    request: Request,
    path: Path,
    progress: Progress,
    timeline: Timeline | None,
    sharers: int = 1,
) -> Iterator[Callable[[Progress], Iterator[Report]]]:
    """Does what needs no idle machine, and gives the function that does the rest."""
    _refuse_bad_input(package, request, path)
    planned, timeline = plan_rows(package, request), timeline or Timeline()
    todo = to_measure(planned, request)
    if not todo:
        raise Unavailable(f"No configuration can run. {' '.join(dict.fromkeys(map(str, planned.values())))}")
    images = tuple(str(image.resolve()) for image in find_images(request.images))
    truth = GroundTruth(request.annotations, package.manifest) if request.annotations else None
    _warn_if_calibrated_on(images, package, todo)

    with scratch_folder() as scratch:
        digests = inputs.write_pool(scratch / "pool.npz", package.manifest, images, request.batches[-1])
        report = _empty_report(package, request, path, images, digests, truth)
        earlier = resumable(path, report, package, todo, request.engines) if request.resume else None
        rows = {
            key: Row(**dict(key), status="skipped", reason=reason or _UNFINISHED)
            for key, reason in planned.items()
        } | {row.key: row for row in (*request.settled, *(earlier.rows if earlier else ()))}
        todo = [key for key in todo if rows[key].status != "ok"]
        if earlier and not todo:
            gone = {step.name for step in earlier.steps if step.kind == "row"} - {
                row.name for row in earlier.rows
            }
            kept = {
                "rows": tuple(rows.values()),
                "pictures": earlier.pictures[: request.pictures],
                "steps": tuple(step for step in earlier.steps if step.name not in gone),
                "complete": True,
            }
            save(path, finished := assess(earlier.model_copy(update=kept)))
            yield lambda _: iter([finished])
            return

        shared = _shared(package, request, todo[0], scratch, images, report, timeline)
        report = report.model_copy(update={"rows": tuple(rows.values())})
        first_try = prepare(shared, todo, report, sharers, progress)

        def measure(progress: Progress) -> Iterator[Report]:
            lacked_room = sharers > 1 and first_try.results is None  # perhaps
            reference = prepare(shared, todo, report, 1, progress) if lacked_room else first_try
            for each in measure_rows(package, shared, reference, todo, report, truth, progress):
                pictures = with_earlier(each.pictures, earlier.pictures if earlier else (), request.pictures)
                save(path, saved := each.model_copy(update={"pictures": pictures}))
                yield saved

        yield measure


def _warn_if_calibrated_on(images: Sequence[str], package: Package, todo: Sequence[RowKey]) -> None:
    if (calibration := package.manifest.calibration) and any(row.precision == "int8" for row in todo):
        from toolkit.export.int8.calibration import split_images

        with suppress(BadInput):
            if split_images(list(map(Path, images))).sha256 == calibration.sha256:
                log.warning(
                    "INT8 was calibrated on %d of these images, so its accuracy may look too good.",
                    calibration.images,
                )


def _refuse_bad_input(package: Package, request: Request, path: Path) -> None:
    refuse_foreign_report(path)
    refuse_unbatched(package)
    for engine in request.engines:
        refuse_other_model(engine, package.manifest)
    for precision in request.precisions or package.manifest.precisions:
        for variant in package.manifest.variants:
            package.onnx(variant, precision)
    if request.tiles and not task_of(package.manifest.head).has_boxes:
        raise BadInput(f"--tile needs boxes to merge, and {package.folder} has a raw head. Drop it.")
    if request.arrivals and request.arrivals.input != "array" and not package.manifest.sizes:
        raise BadInput(f"{package.folder} takes no images. Drop --cameras, or with --rate add --input array.")


def _empty_report(
    package: Package,
    request: Request,
    path: Path,
    images: Sequence[str],
    digests: inputs.Digests,
    truth: GroundTruth | None,
) -> Report:
    given = request.annotations
    boxes = given and repr([sorted(each.items()) for each in (given.boxes, given.names)])
    if (
        given
        and truth
        and (task_of(package.manifest.head).field or any(box.is_difficult for box in given.objects))
    ):
        boxes = repr((truth.truths, given.names, given.sigmas))
    return Report(
        environment=describe_machine().model_copy(update={"dollars_per_hour": request.dollars_per_hour}),
        model=describe_model(package),
        settings=_settings(package, request),
        inputs=Inputs(
            count=len(images),
            sha256=digests.with_canvas,
            files_sha256=digests.files,
            reference="",
            annotated=len(given.boxes) if given else 0,
            annotations_sha256=hashlib.sha256(boxes.encode()).hexdigest() if boxes else None,
            objects=len(given.objects) if given else 0,
            crowds=sum(box.crowd for box in given.objects) if given else 0,
            map_limit=truth.raised_limit if truth else None,
            size_mix=inputs.size_mix(package.manifest, images),
            shrunk=inputs.shrunk(package.manifest, images, request.tiles.size if request.tiles else None),
        ),
        command=request.command,
        verdict=_earlier_verdict(path, package, request),
        rows=(),
        complete=False,
    )


def _earlier_verdict(path: Path, package: Package, request: Request) -> Verdict:
    report, gpu = earlier_report(path, package), probe()[0]
    if report is None or report.settings.device != request.device:
        return Verdict()
    return report.verdict if request.device == "cpu" or (gpu and device(report) == gpu.name) else Verdict()


def _settings(package: Package, request: Request) -> Settings:
    traffic, most = request.traffic, request.protocol.replay_calls
    precisions = [*package.manifest.precisions, *(each.precision for each in request.engines)]
    return Settings(
        batches=(1,) if request.tiles else request.batches,
        tiles=request.tiles and request.tiles.model_copy(update={"batch": request.batches[-1]}),
        device=request.device,
        threshold=request.threshold,
        protocol=request.protocol.name,
        max_profiles=request.demand.max_profiles if request.demand else None,
        floors=floors(request.min_matched, precisions, package.manifest.head),
        max_map_drop=request.max_map_drop,
        budgets=request.budgets,
        arrivals=request.arrivals,
        traffic=Replayed(name=traffic.name, calls=traffic.calls, sizes=traffic.replay(most))
        if traffic
        else None,
    )


def _shared(
    package: Package,
    request: Request,
    row: RowKey,
    scratch: Path,
    images: tuple[str, ...],
    report: Report,
    timeline: Timeline,
) -> Shared:
    job = CompareJob(
        folder=package.folder,
        row=row,
        batches=request.batches,
        onnx_sha256=package.manifest.onnx_sha256,
        pool=scratch / "pool.npz",
        images=images,
        results=scratch / "reference",
        threshold=request.threshold,
        weakest=WEAKEST if request.annotations else weakest_compared(request.threshold),
        protocol=request.protocol.for_p99() if request.budgets.p99_ms else request.protocol,
        traffic=report.settings.traffic.sizes if report.settings.traffic else (),
        tiles=request.tiles,
    )
    glance, places = glance_scope(request, report.inputs.size_mix), None
    if glance.variant is not None:
        routes = enumerate(inputs.routes(package.manifest, images))
        places = tuple(place for place, variant in routes if variant == glance.variant)
    engines = EngineSupply(package.folder, scratch, request, timeline)
    return Shared(request, job, scratch, engines, timeline, glance, places)
