"""`wtk build-engine`: decide what needs doing, and have workers do it."""

import logging
import math
import shutil
import statistics
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from toolkit.engine.making import TIMINGS, BuildOrder, Making
from toolkit.errors import BadInput, Unavailable
from toolkit.package.folder import commit, editing, open_package, refuse_foreign
from toolkit.package.literals import Mode, Precision
from toolkit.package.manifest import Engine, ProfileGoal
from toolkit.runtime.engines import incompatibility, staleness
from toolkit.system.progress import Progress, prefixed, silent

log = logging.getLogger(__name__)

_RECORDING = threading.Lock()  # the package's own lock holds off other processes only
_USUAL_PROFILE_S = 120  # for `tensorrt` on a small GPU, until a build here has shown better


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
        order = BuildOrder(precision, tuple(batches), mode, demand, variant)
        return build_held(folder, staging, order, progress, patience_s)


def build_held(
    folder: Path, staging: Path, order: BuildOrder, progress: Progress, patience_s: float | None
) -> tuple[Engine, bool]:
    """As `build_engine`, inside `editing`. Several threads may, each with a `staging` of its own."""
    with _RECORDING:
        package = open_package(folder)
    if order.variant >= len(package.manifest.variants):
        raise BadInput(f"{folder} was exported again during this run. Run it again.")
    making = Making(package, order)
    engine, problem = making.earlier, _problem(making)
    progress = prefixed(progress, making.variant.name) if len(package.manifest.variants) > 1 else progress
    with _RECORDING:
        refuse_foreign(folder, [making.plan_name, making.kernels_name, TIMINGS])
    if (
        engine
        and problem
        and engine.gpu
        and not making.gpu
        and not staleness(package, making.variant, engine)
    ):
        raise Unavailable(
            f"{folder / engine.plan.file} was built on {engine.gpu.name}, and with no GPU here its "
            "replacement could not be checked. Build on the GPU host, or delete the engine first."
        )
    if order.demand and order.demand.traffic and order.demand.max_profiles != making.demand.max_profiles:
        log.info("Keeping the last build's --max-profiles %d.", making.demand.max_profiles)

    if engine is None or problem:
        if engine:
            log.info("%s %s; building it again.", folder / engine.plan.file, problem)
        try:
            engine = making.make(staging, progress, patience_s)
        finally:
            keep_timings(making, staging)
    elif making.is_checked and _lacks_kernels(making, engine):
        log.info("%s needs its kernel cache filled again.", folder / engine.plan.file)
        shutil.copyfile(folder / engine.plan.file, staging / engine.plan.file)
        engine = making.first_start(staging, engine, progress, patience_s)
    else:
        if engine.demand != making.demand:  # other traffic, which the same profiles suit
            engine = engine.model_copy(update={"demand": making.demand})
            _record(folder, order.variant, engine, staging)
        return engine, False
    _record(folder, order.variant, engine, staging)
    return engine, True


def keep_timings(making: Making, staging: Path) -> None:
    """Inside `editing`. Every build reads the package's one timing cache, and adds to it."""
    if cache := making.timing_cache(staging):
        with _RECORDING, tempfile.TemporaryDirectory(dir=staging) as own:
            # Alone, or a plan that has not been checked would be moved in with it.
            (staging / TIMINGS).replace(Path(own, TIMINGS))
            manifest = open_package(making.package.folder).manifest
            commit(making.package.folder, manifest.model_copy(update={"timing_cache": cache}), Path(own))


def is_built(making: Making) -> bool:
    return making.earlier is not None and not _problem(making)


def _slow(makings: Sequence[Making]) -> list[Making]:
    return [each for each in makings if not each.library.compiles_at_load and not is_built(each)]


def _build_s(making: Making) -> float:
    earlier = [
        engine.build_s / len(engine.profiles)
        for variant in making.package.manifest.variants
        for engine in variant.engines
        if not incompatibility(engine, making.library, making.gpu)
    ]
    return len(making.profiles) * statistics.mean(earlier or [_USUAL_PROFILE_S])


def slow_build_s(makings: Sequence[Making]) -> float:
    """How long `tensorrt` will take over those that are still to be built."""
    return sum(map(_build_s, _slow(makings)))


def estimate(makings: Sequence[Making]) -> str | None:
    if not (slow := _slow(makings)):
        return None
    count = sum(len(each.profiles) for each in slow)
    minutes = math.ceil(sum(map(_build_s, slow)) / 60)
    return (
        f"tensorrt times kernels for one profile after another. {count} will take about {minutes} min. "
        "--max-profiles changes how many an engine has."
    )


def _record(folder: Path, index: int, engine: Engine, staging: Path) -> None:
    with _RECORDING:
        manifest, kind = open_package(folder).manifest, (engine.precision, engine.mode)
        variants = list(manifest.variants)
        others = [each for each in variants[index].engines if (each.precision, each.mode) != kind]
        variants[index] = variants[index].with_engines([*others, engine])
        commit(folder, manifest.with_variants(variants), staging)


def _problem(making: Making) -> str | None:
    """Why the package's engine does not fill the order, if it has one."""
    if (engine := making.earlier) is None:
        return None
    stale = staleness(making.package, making.variant, engine)
    if problem := stale or incompatibility(engine, making.library, making.gpu):
        return problem
    if making.gpu and engine.gpu is None:
        return "was built without a GPU"
    if engine.batches != making.order.batches:
        return "is for other batch sizes"
    is_replanned = making.demand != engine.demand and making.profiles != engine.profiles
    return "has other profiles than this plan" if is_replanned else None


def _lacks_kernels(making: Making, engine: Engine) -> bool:
    if not making.library.compiles_at_load:
        return False
    other_driver = bool(engine.gpu and making.gpu and engine.gpu.cuda != making.gpu.cuda)
    return other_driver or engine.cache is None or making.package.damage(engine.cache) is not None
