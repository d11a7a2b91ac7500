"""`wtk build-engine`: decide what needs doing, and have workers do it."""

import functools
import logging
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from toolkit.engine.profiles import describe_plan, plan_profiles
from toolkit.errors import Unavailable
from toolkit.package.folder import Package, commit, describe, editing, open_package, refuse_foreign
from toolkit.package.literals import Mode, Precision
from toolkit.package.manifest import Cold, Demand, Engine, Gpu
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.trt_library import TensorRT
from toolkit.runtime.engines import foreignness, staleness
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.progress import Progress, silent
from toolkit.system.subprocesses import run_worker

log = logging.getLogger(__name__)


def build_engine(
    folder: Path,
    precision: Precision,
    batches: Sequence[int],
    mode: Mode = "tuned",
    progress: Progress = silent,
    patience_s: float | None = None,
    demand: Demand | None = None,
) -> tuple[Engine, bool]:
    """The engine, and whether it had to be built. What `demand` leaves open stays as it was planned."""
    open_package(folder).require(precision)
    gpu, work = probe()[0], functools.partial(run_worker, patience_s=patience_s, progress=progress)
    with editing(folder) as staging:
        package = open_package(folder)
        engine = package.manifest.engine(precision, mode)
        library = trt_library.import_library(
            trt_library.choose(engine.library if engine else None, gpu is not None)
        )
        stem = f"model.{precision}" if mode == "tuned" else f"baseline.{precision}"
        plan, cache = staging / f"{stem}.engine", staging / f"{stem}.{library.cache_kind}"
        refuse_foreign(folder, [plan.name, cache.name])

        demand = _inherit(demand or Demand(), engine, batches)
        problem = engine and _problem(package, engine, library, gpu, batches, demand)
        if engine and problem and engine.gpu and not gpu and not staleness(package, engine):
            raise Unavailable(
                f"{folder / engine.plan.file} was built on {engine.gpu.name}, and with no GPU here its "
                "replacement could not be checked. Build on the GPU host, or delete the engine first."
            )
        if engine is None or problem:
            if engine:
                log.info("%s %s; building it again.", folder / engine.plan.file, problem)
            engine = _compile(package, precision, batches, mode, demand, library, gpu, plan, cache, work)
        elif gpu and mode == "tuned" and _needs_first_start(package, engine, library, gpu):
            log.info("%s needs its kernel cache filled again.", folder / engine.plan.file)
            shutil.copyfile(folder / engine.plan.file, plan)
        else:
            if engine.demand != demand:  # other traffic, which the same profiles suit
                engine = engine.model_copy(update={"demand": demand})
                _record(package, engine, staging)
            return engine, False
        if gpu and mode == "tuned" and package.manifest.reference:
            engine = _first_start(package, engine.model_copy(update={"gpu": gpu}), cache, work)

        _record(package, engine, staging)
        return engine, True


def _record(package: Package, engine: Engine, staging: Path) -> None:
    others = [e for e in package.manifest.engines if (e.precision, e.mode) != (engine.precision, engine.mode)]
    commit(package.folder, package.manifest.model_copy(update={"engines": (*others, engine)}), staging)


def _inherit(demand: Demand, earlier: Engine | None, batches: Sequence[int]) -> Demand:
    """A plan outlives a new export or added sizes. Dropping a size starts afresh."""
    if earlier is None or not set(earlier.batches) <= set(batches):
        return demand
    if demand.traffic and not demand.max_profiles and earlier.demand.max_profiles:
        log.info("Keeping the last build's --max-profiles %d.", earlier.demand.max_profiles)
    return Demand(
        traffic=demand.traffic or earlier.demand.traffic,
        max_profiles=demand.max_profiles or earlier.demand.max_profiles,
    )


def _problem(
    package: Package,
    engine: Engine,
    library: TensorRT,
    gpu: Gpu | None,
    batches: Sequence[int],
    demand: Demand,
) -> str | None:
    if problem := staleness(package, engine) or foreignness(engine, library, gpu):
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


def _compile(
    package: Package,
    precision: Precision,
    batches: Sequence[int],
    mode: Mode,
    demand: Demand,
    library: TensorRT,
    gpu: Gpu | None,
    plan: Path,
    cache: Path,
    work: Callable[..., Any],
) -> Engine:
    profiles, earlier = plan_profiles(batches, mode, demand), package.manifest.engine(precision, mode)
    onnx = package.onnx(precision)
    log.info("Plan for %s: %s.", plan.name, describe_plan(profiles))
    # Timings outlive a change of weights or profiles, but not of library or GPU.
    timings = earlier.cache if earlier and not foreignness(earlier, library, gpu) else None
    job = {
        "library": library.name,
        "onnx": str(onnx),
        "input": package.manifest.input.model_dump(),
        "profiles": [profile.model_dump() for profile in profiles],
        "on_gpu": gpu is not None,
        "earlier_cache": str(package.folder / timings.file)
        if timings and not package.damage(timings)
        else None,
        "plan": str(plan),
        "cache": str(cache),
    }
    started = time.monotonic()
    work("toolkit.engine.build_worker:compile_plan", job)
    return Engine(
        plan=describe(plan),
        precision=precision,
        mode=mode,
        library=library.name,
        version=library.version,
        gpu=gpu,
        profiles=profiles,
        batches=tuple(batches),
        onnx_sha256=package.manifest.graphs[precision].sha256,
        build_s=round(time.monotonic() - started, 2),
        cache=describe(cache) if cache.exists() else None,
        demand=demand,
    )


def _first_start(package: Package, engine: Engine, cache: Path, work: Callable[..., Any]) -> Engine:
    assert package.manifest.reference
    staging = cache.parent
    job = {
        "folder": str(staging),
        "manifest": package.manifest.model_copy(update={"engines": (engine,)}).model_dump(mode="json"),
        "reference": str(package.exported(package.manifest.reference)),
        "cache": str(cache),
    }
    empty = {"CUDA_CACHE_PATH": str((staging / "driver-cache").resolve())}
    result = work("toolkit.engine.check_worker:check_engine", job, env=empty)
    update = {
        "cache": describe(cache) if cache.exists() else None,
        "checked": True,
        "matched": result["matched"],
        "first_start": Cold(**result["first_start"]),
    }
    return engine.model_copy(update=update)
