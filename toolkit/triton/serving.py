"""What Triton is to serve, and how it is to batch, from the package and its report."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import takewhile

from toolkit.analysis import fleet
from toolkit.analysis.assessment import open_report
from toolkit.analysis.budgets import tail_ms
from toolkit.analysis.verdict import inaccuracy
from toolkit.errors import BadInput, CheckFailed
from toolkit.images.tiling import Tiling
from toolkit.package.batches import DEFAULT_BATCHES, format_batches
from toolkit.package.folder import REPORT, Package
from toolkit.package.formats import read_own_json
from toolkit.package.literals import BackendName, Device, Precision
from toolkit.package.manifest import Engine, Variant
from toolkit.package.sizes import format_sizes
from toolkit.records.formatting import device as device_name
from toolkit.records.formatting import number
from toolkit.records.schema import BatchTimes, Report, Row
from toolkit.runtime.choice import BackendAndPrecision, refuse_over_fixed_batch, refuse_unbatched, select
from toolkit.runtime.engines import whole_engine
from toolkit.runtime.tasks import task_of

log = logging.getLogger(__name__)

# Triton hands a Python process its requests one by one, which limits it long before the GPU does.
PYTHON_INSTANCES = 3


@dataclass(frozen=True)
class Overrides:
    """The flags of `wtk triton` that overrule the report."""

    backend: BackendName | None = None
    precision: Precision | None = None
    device: Device | None = None
    max_batch: int | None = None
    p99_ms: float | None = None
    in_python: bool = False  # around `toolkit.load`, which can run any backend
    graphs: bool = False
    instances: int | None = None
    gpu: int | None = None
    tiling: Tiling | None = None


@dataclass(frozen=True)
class Batching:
    max_batch: int
    preferred: int | None
    delay_us: int
    reason: str


@dataclass(frozen=True)
class Serving:
    backend: BackendName
    precision: Precision
    device: Device
    engine: Engine | None
    batching: Batching
    graphs: tuple[int, ...] = ()  # the batch sizes that Triton is to capture
    in_python: bool = False
    instances: int = 1  # on each GPU
    gpu: int | None = None  # the only one of the server's
    tiling: Tiling | None = None


def plan_serving(package: Package, flags: Overrides) -> list[Serving]:
    """For each input size, or one for them all in Python."""
    refuse_unbatched(package)
    refuse_over_fixed_batch(package, flags.max_batch)
    if flags.tiling and not (flags.in_python and task_of(package.manifest.head).has_boxes):
        raise BadInput("--tile needs --backend wtk, and a package that gives boxes to merge. Drop it.")
    if fixed := package.manifest.fixed_batch:
        if not flags.in_python:
            raise BadInput(
                f"{package.folder} has a fixed batch size, and Triton's batcher needs a dynamic one. "
                "Use --backend wtk."
            )
        flags = replace(flags, max_batch=flags.max_batch or fixed)
    report = _report(package, flags)
    device = flags.device or (report.settings.device if report else "cuda")
    backend, precision = _select(package, report, flags, device)
    budget = _budget(report, flags)
    if report and report.settings.tiles:
        flags = replace(flags, max_batch=flags.max_batch or report.settings.max_batch)
    if flags.in_python:
        return [_in_python(package, report, (backend, precision), device, budget, flags)]
    plans = []
    for variant, each in enumerate(package.manifest.variants):
        engine = _engine(package, each, precision, device) if backend == "trt" else None
        measured = _timings(report, f"{backend} {precision} tuned", engine, variant)
        batching = _batching(measured, budget, flags.max_batch, engine)
        if engine:
            _refuse_gaps(package, engine, batching.max_batch)
        graphs = _graph_sizes(engine, batching.max_batch) if engine and flags.graphs else ()
        plans.append(
            Serving(
                backend,
                precision,
                device,
                engine,
                batching,
                graphs,
                instances=flags.instances or 1,
                gpu=flags.gpu,
            )
        )
    return plans


def _budget(report: Report | None, flags: Overrides) -> float | None:
    """The p99 that caps the batch size. A picture in tiles is done soonest with the largest batches."""
    measured = report.settings.tiles if report else None
    if measured and measured.size and not flags.tiling:
        log.warning("The report is for tiles. To serve those, add --tile %s.", format_sizes([measured.size]))
    if not (flags.tiling or measured):
        return flags.p99_ms or (report.settings.budgets.p99_ms if report else None)
    if flags.p99_ms:
        raise BadInput(
            "--p99 caps the batch size, which needs timings of batches, not of tiles. Use --batch."
        )
    return None


def _in_python(
    package: Package,
    report: Report | None,
    selection: BackendAndPrecision,
    device: Device,
    budget: float | None,
    flags: Overrides,
) -> Serving:
    backend, precision = selection
    package.require(precision)
    if not package.manifest.sizes:
        raise BadInput(f"{package.folder} takes no images, and --backend wtk does. Use --backend ort or trt.")
    engines = [
        whole_engine(package, each, precision) for each in package.manifest.variants if backend == "trt"
    ]
    engine = engines[0] if engines else None
    measured = _timings(report, f"{backend} {precision} tuned", engine, None)
    largest = _batching(measured, budget, flags.max_batch, engine).max_batch
    if any(largest > each.batches[-1] for each in engines):
        raise BadInput(
            f"The engine does not take batch {largest}. Lower --batch, or run: "
            f"wtk build-engine {package.quoted} --batch 1-{largest} --precision {precision}"
        )
    batching = Batching(
        largest, None, 0, "Whatever is waiting goes as one batch; no request waits for others."
    )
    instances = flags.instances or (_python_instances(report, selection) if device == "cuda" else 1)
    return Serving(
        backend,
        precision,
        device,
        engine,
        batching,
        in_python=True,
        instances=instances,
        gpu=flags.gpu,
        tiling=flags.tiling,
    )


def _measured(report: Report | None, name: str) -> Row | None:
    return next((row for row in report.measured if row.name == name), None) if report else None


def _python_instances(report: Report | None, selection: BackendAndPrecision) -> int:
    """As many as are of use, and as the report says will fit in its budget and in most of the GPU."""
    row = _measured(report, f"{' '.join(selection)} tuned")
    if not (report and row and row.gpu_memory and (gpu := report.environment.gpu)):
        return PYTHON_INSTANCES
    room_mb = min(report.settings.budgets.memory_mb or math.inf, 0.75 * gpu.memory_mb)
    return max(1, min(PYTHON_INSTANCES, int(room_mb // max(1, row.gpu_memory.peak_mb))))


def _graph_sizes(engine: Engine, max_batch: int) -> tuple[int, ...]:
    """Triton would capture all of a range on one context, which TensorRT leaves undefined."""
    ranges = [range(each.min, each.max + 1) for each in engine.profiles if each.min < each.max]
    return tuple(size for size in range(1, max_batch + 1) if not any(size in each for each in ranges))


def _report(package: Package, flags: Overrides) -> Report | None:
    """The package's, if it is about these graphs on the device that is wanted."""
    path = package.folder / REPORT
    if read_own_json(path) is None:
        if path.exists():
            log.warning("Ignoring %s, which is damaged or not wtk's.", path)
        return None
    report = open_report(path)
    device = "cuda" if flags.backend == "trt" else flags.device
    if report.model.onnx_sha256 != package.manifest.onnx_sha256:
        log.warning("Ignoring %s, which was measured on an earlier export.", path)
        return None
    if device not in (None, report.settings.device):
        log.warning("Ignoring %s, which was measured on %s and not %s.", path, report.settings.device, device)
        return None
    # Of a fleet: the GPU that the engine is for, else the best type.
    parts = sorted(fleet.split(report), key=lambda part: part.environment != report.environment)
    engines = (engine for each in package.manifest.variants for engine in each.engines)
    built_for = {engine.gpu.name for engine in engines if engine.gpu and flags.backend != "ort"}
    return next((part for part in parts if device_name(part) in built_for), parts[0])


def _timings(
    report: Report | None, name: str, engine: Engine | None, variant: int | None
) -> tuple[BatchTimes, ...]:
    row = _measured(report, name)
    if not (report and row):
        return ()
    if wrong := inaccuracy(row, report.settings):
        raise CheckFailed(f"{name} is not correct. {wrong} Choose another --precision or --backend.")
    if report.settings.tiles:  # its calls were whole pictures
        return ()
    if engine and engine.gpu and engine.gpu.name != device_name(report):
        log.warning(
            "The report's timings are from %s, and the engine is for %s.",
            device_name(report),
            engine.gpu.name,
        )
        return ()
    if row.partial:
        log.warning(
            "%s was timed only at batch %s, so its batches may be smaller than they could be. "
            "wtk compare --backends %s --precision %s times them all.",
            name,
            format_batches(times.batch for times in row.batches),
            row.backend,
            row.precision,
        )
    return row.sizes[variant].batches if row.sizes and variant is not None else row.batches


def _select(package: Package, report: Report | None, flags: Overrides, device: Device) -> BackendAndPrecision:
    ranking = [(row.backend, row.precision) for row in report.verdict.ranking] if report else []
    # wtk writes no model for Triton's PyTorch backend.
    selected = select(
        package.manifest,
        ranking,
        flags.backend,
        flags.precision,
        device,
        lambda name: flags.in_python or name != "torch",
    )
    if report and selected not in ranking:
        log.warning("The report has no passing result for %s %s, so its accuracy is unverified.", *selected)
    for loser in report.verdict.losers if report and selected in ranking else ():
        if loser.broke and loser.row.name == f"{' '.join(selected)} tuned":
            log.warning("%s is outside the report's budgets. %s", loser.row.name, loser.reason)
    return selected


def _engine(package: Package, variant: Variant, precision: Precision, device: Device) -> Engine:
    if device == "cpu":
        raise BadInput("TensorRT does not run on the CPU. Use --backend ort, or --device cuda.")
    engine = variant.engine(precision)
    if engine is None or engine.library != "tensorrt":
        raise BadInput(
            f"{package.folder} has no {precision} engine from tensorrt. Triton links TensorRT, which cannot "
            "load TensorRT-RTX's engines. Use --backend wtk; or install the server's release of tensorrt, "
            f"and run: wtk build-engine {package.quoted} --precision {precision}"
        )
    return whole_engine(package, variant, precision)


def _refuse_gaps(package: Package, engine: Engine, max_batch: int) -> None:
    covered = {size for profile in engine.profiles for size in range(profile.min, profile.max + 1)}
    if gaps := set(range(1, max_batch + 1)) - covered:
        raise BadInput(
            f"No profile of the engine takes batch {format_batches(gaps)}. Triton's batcher forms any "
            f"size up to {max_batch}, and does not pad. Lower --batch, or run: "
            f"wtk build-engine {package.quoted} --batch 1-{max_batch} --precision {engine.precision}"
        )


def _batching(
    measured: tuple[BatchTimes, ...], budget: float | None, asked: int | None, engine: Engine | None
) -> Batching:
    if not measured:
        if budget:
            raise BadInput(
                "Nothing was measured for this configuration, so no budget can be met. Run wtk compare first."
            )
        largest = asked or (engine.batches if engine else DEFAULT_BATCHES)[-1]
        return Batching(
            largest,
            None,
            0,
            "Nothing was measured for this configuration, so requests never wait for others.",
        )
    fitting = list(takewhile(lambda times: not budget or tail_ms(times) <= budget, measured))
    if not fitting and not asked:
        raise CheckFailed(
            f"Even batch {measured[0].batch} takes {number(tail_ms(measured[0]))} ms, over the p99 budget of "
            f"{budget:g} ms. Raise --p99, or give --batch to serve it all the same."
        )
    largest = asked or fitting[-1].batch
    within = [times for times in fitting if times.batch <= largest]
    preferred = max(within, key=lambda times: times.images_per_s).batch if within else None
    # A size between two that were measured is taken to be as slow as the larger.
    covering = next((times for times in fitting if times.batch >= largest), None)
    if budget is None:
        return Batching(largest, preferred, 0, "There is no p99 budget, so requests never wait for others.")
    if covering is None:
        log.warning("Batch %d is not known to fit the p99 budget of %g ms.", largest, budget)
        return Batching(
            largest, preferred, 0, "The budget has no time to spare, so requests never wait for others."
        )
    worst = max((times for times in fitting if times.batch <= covering.batch), key=tail_ms)
    slowest = tail_ms(worst)
    # Half of what is spare stays for the network and the server. Waiting longer than a call never pays.
    delay_ms = 0 if preferred == 1 else min((budget - slowest) / 2, measured[0].p50_ms)
    tail = "A call's p99" if worst.p99_interval_ms else f"The slowest of {len(worst.samples_ms)} calls"
    reason = f"{tail}, {number(slowest)} ms, and a wait of {number(delay_ms)} ms fit {budget:g} ms."
    return Batching(largest, preferred, int(delay_ms * 1000), reason)
