"""`wtk build-engine`: decide what needs doing, and have workers do it."""

import logging
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.engine.build_worker import BuildJob, compile_plan
from toolkit.engine.check_worker import CheckJob, check_engine
from toolkit.engine.kernel_worker import compile_in_parts
from toolkit.engine.profiles import describe_plan, plan_profiles
from toolkit.errors import BadInput, Unavailable
from toolkit.package.folder import Package, commit, describe, editing, file_name, open_package, refuse_foreign
from toolkit.package.literals import Mode, Precision
from toolkit.package.manifest import Engine, Gpu, Manifest, ProfileGoal
from toolkit.package.sizes import format_sizes
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.trt_library import TensorRT
from toolkit.runtime.engines import incompatibility, staleness
from toolkit.runtime.gpu.cuda import old_driver, probe, require_gpu
from toolkit.system.progress import Progress, prefixed, silent
from toolkit.system.subprocesses import run_worker

log = logging.getLogger(__name__)

_RECORDING = threading.Lock()  # the package's own lock holds off other processes only


@dataclass(frozen=True)
class Order:
    """One input size's engine. What `demand` leaves open stays as it was planned."""

    precision: Precision
    batches: tuple[int, ...]
    mode: Mode = "tuned"
    demand: ProfileGoal | None = None
    variant: int = 0
    # How many may compile its kernels, while other work goes on. With None, its first start is timed alone.
    processes: int | None = None


def build_engine(
    folder: Path,
    precision: Precision,
    batches: Sequence[int],
    mode: Mode = "tuned",
    progress: Progress = silent,
    patience_s: float | None = None,
    demand: ProfileGoal | None = None,
    variant: int = 0,
) -> tuple[Engine, bool]:
    """The engine, and whether it had to be built."""
    open_package(folder).require(precision)
    with editing(folder) as staging:
        order = Order(precision, tuple(batches), mode, demand, variant)
        return build_held(folder, staging, order, progress, patience_s)


def build_held(
    folder: Path, staging: Path, order: Order, progress: Progress, patience_s: float | None
) -> tuple[Engine, bool]:
    """As `build_engine`, inside `editing`. Several threads may, each with a `staging` of its own."""
    gpu = require_gpu("Building an engine") if old_driver() else probe()[0]
    with _RECORDING:
        whole = open_package(folder)
    precision, batches, mode, variant = order.precision, order.batches, order.mode, order.variant
    if variant > len(whole.manifest.variants):
        raise BadInput(f"{folder} was exported again during this run. Run it again.")
    package, sizes = whole.split()[variant], whole.manifest.sizes
    progress = prefixed(progress, format_sizes([sizes[variant]])) if len(sizes) > 1 else progress
    engine = package.manifest.engine(precision, mode)
    library = trt_library.import_library(trt_library.choose(engine.library if engine else None, bool(gpu)))
    quantization = package.manifest.graphs[precision].quantization
    if quantization and quantization.convolutions and not library.builds_int8_convolutions:
        raise Unavailable(
            f"TensorRT-RTX {library.version} builds no INT8 convolutions. Install tensorrt 10.12 or later, "
            "or deploy FP16. TensorRT-RTX 1.7 builds them too, but does not run on Hopper GPUs."
        )
    stem = file_name("model" if mode == "tuned" else "baseline", precision, sizes, variant)
    plan, cache = staging / f"{stem}.engine", staging / f"{stem}.{library.cache_kind}"
    with _RECORDING:
        refuse_foreign(folder, [plan.name, cache.name])

    demand = _inherit(order.demand or ProfileGoal(), engine, batches)
    problem = engine and _problem(package, engine, library, gpu, batches, demand)
    if engine and problem and engine.gpu and not gpu and not staleness(package, engine):
        raise Unavailable(
            f"{folder / engine.plan.file} was built on {engine.gpu.name}, and with no GPU here its "
            "replacement could not be checked. Build on the GPU host, or delete the engine first."
        )
    if engine is None or problem:
        if engine:
            log.info("%s %s; building it again.", folder / engine.plan.file, problem)
        profiles, onnx = plan_profiles(batches, mode, demand), package.onnx(precision)
        log.info("Building %s with %s.", plan.name, describe_plan(profiles))
        timings = _timing_cache(package, engine, library, gpu)
        job = BuildJob(library.name, onnx, package.manifest.input, profiles, bool(gpu), timings, plan, cache)
        started = time.monotonic()
        run_worker(compile_plan, job, progress, patience_s)
        engine = Engine(
            plan=describe(plan),
            precision=precision,
            mode=mode,
            library=library.name,
            version=library.version,
            gpu=gpu,
            profiles=profiles,
            batches=batches,
            onnx_sha256=package.manifest.graphs[precision].sha256,
            build_s=round(time.monotonic() - started, 2),
            cache=describe(cache) if cache.exists() else None,
            demand=demand,
        )
    elif gpu and mode == "tuned" and _needs_first_start(package, engine, library, gpu):
        log.info("%s needs its kernel cache filled again.", folder / engine.plan.file)
        shutil.copyfile(folder / engine.plan.file, plan)
    else:
        if engine.demand != demand:  # other traffic, which the same profiles suit
            engine = engine.model_copy(update={"demand": demand})
            _record(folder, variant, engine, staging)
        return engine, False
    if gpu and mode == "tuned" and package.manifest.reference:
        alone = package.manifest.model_copy(update={"engines": (engine.model_copy(update={"gpu": gpu}),)})
        check = CheckJob(Package(staging, alone), package.exported(package.manifest.reference), cache)
        engine = _checked(check, order.processes, progress, patience_s)

    _record(folder, variant, engine, staging)
    return engine, True


def _checked(check: CheckJob, processes: int | None, progress: Progress, patience_s: float | None) -> Engine:
    if processes is None:
        empty_cache = {"CUDA_CACHE_PATH": str((check.package.folder / "driver-cache").resolve())}
        engine = run_worker(check_engine, check, progress, patience_s, empty_cache)
        return engine.model_copy(update={"compilation": None})
    compiled, compilation = compile_in_parts(check.package, processes, progress, patience_s)
    engine = run_worker(check_engine, replace(check, compiled=compiled), progress, patience_s)
    return engine.model_copy(update={"first_start": None, "compilation": compilation})


def _record(folder: Path, variant: int, engine: Engine, staging: Path) -> None:
    with _RECORDING:
        parts, kind = open_package(folder).manifest.split(), (engine.precision, engine.mode)
        others = [each for each in parts[variant].engines if (each.precision, each.mode) != kind]
        parts[variant] = parts[variant].model_copy(update={"engines": (*others, engine)})
        commit(folder, Manifest.join(parts), staging)


def _inherit(demand: ProfileGoal, earlier: Engine | None, batches: Sequence[int]) -> ProfileGoal:
    """The traffic and the limit on profiles are kept across builds, unless a size is dropped."""
    if earlier is None or not set(earlier.batches) <= set(batches):
        return demand
    if demand.traffic and not demand.max_profiles and earlier.demand.max_profiles:
        log.info("Keeping the last build's --max-profiles %d.", earlier.demand.max_profiles)
    return ProfileGoal(
        traffic=demand.traffic or earlier.demand.traffic,
        max_profiles=demand.max_profiles or earlier.demand.max_profiles,
    )


def _problem(
    package: Package,
    engine: Engine,
    library: TensorRT,
    gpu: Gpu | None,
    batches: Sequence[int],
    demand: ProfileGoal,
) -> str | None:
    if problem := staleness(package, engine) or incompatibility(engine, library, gpu):
        return problem
    if gpu and engine.gpu is None:
        return "was built without a GPU"
    if engine.batches != tuple(batches):
        return "is for other batch sizes"
    replanned = demand != engine.demand and plan_profiles(batches, engine.mode, demand) != engine.profiles
    return "has other profiles than this plan" if replanned else None


def _needs_first_start(package: Package, engine: Engine, library: TensorRT, gpu: Gpu) -> bool:
    if not (library.compiles_at_load and package.manifest.reference):
        return False
    other_driver = engine.gpu is not None and engine.gpu.cuda != gpu.cuda
    return other_driver or engine.cache is None or package.damage(engine.cache) is not None


def _timing_cache(
    package: Package, earlier: Engine | None, library: TensorRT, gpu: Gpu | None
) -> Path | None:
    """Timings outlive a change of weights or profiles, but not of library or GPU."""
    cache = earlier.cache if earlier and not incompatibility(earlier, library, gpu) else None
    return package.folder / cache.file if cache and not package.damage(cache) else None
