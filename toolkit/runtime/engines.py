"""Whether a package's engine can be trusted on this machine."""

from toolkit.errors import BadInput
from toolkit.package.batches import format_batches
from toolkit.package.folder import Package
from toolkit.package.literals import Mode, Precision
from toolkit.package.manifest import Engine, Gpu, Manifest, Variant
from toolkit.runtime.backends.trt_library import TensorRT

ALL_EXACT = 32
BUILDER = 2  # raised when a fault in building is mended, so that `staleness` can tell the engines before it
# TensorRT-RTX loses a transpose in NMS only up to about 360 boxes. At this many, a guard costs 0.4%.
SAFE_CANDIDATES = 1024


def rebuild_command(package: Package, engine: Engine) -> str:
    batches = format_batches(engine.batches)
    return f"wtk build-engine {package.quoted} --batch {batches} --precision {engine.precision}"


def profile_of(engine: Engine, batch: int) -> int:
    """The index of the first that takes it."""
    return next(at for at, each in enumerate(engine.profiles) if each.min <= batch <= each.max)


def exact_sizes(engine: Engine) -> tuple[int, ...]:
    """The sizes that get a context and kernels of their own. The others run padded to the next of these.

    Each costs seconds at the first start and tenths at every one, so a long range gets three a doubling.
    """
    built, traffic = engine.batches, engine.demand.traffic
    if len(built) <= ALL_EXACT:
        return built
    busy = {size for size, calls in traffic.items() if calls >= sum(traffic.values()) / 100}
    ends = {profile.max for profile in engine.profiles}
    # The largest built size of each step, so that padding adds under a third.
    steps = {_rounded_up(size): size for size in built}
    return tuple(sorted({*busy, *ends, *steps.values()} & set(built)))


def _rounded_up(size: int) -> int:
    """To 1, 1.25 or 1.5 times a power of two, which are the sizes that people choose."""
    step = 1 << max(0, (size - 1).bit_length() - 3)
    steps = -(-size // step)
    return step * (8 if steps == 7 else steps)


def staleness(package: Package, variant: Variant, engine: Engine) -> str | None:
    """What is wrong with an engine on any machine, as the end of a sentence."""
    if damage := package.damage(engine.plan):
        return damage
    graph = variant.graphs.get(engine.precision)
    if graph is None or graph.sha256 != engine.onnx_sha256:
        return "is stale: it was built from an earlier export"
    # A serving host may leave the ONNX file out; one that is there must be the engine's own.
    if (package.folder / graph.onnx.file).exists() and (damage := package.damage(graph.onnx)):
        return f"is stale: {graph.onnx.file} {damage}"
    if _may_have_lost_a_transpose(package.manifest, variant, engine):
        return "is stale: its builder had a fault that loses boxes at batch 1"
    return None


def _may_have_lost_a_transpose(manifest: Manifest, variant: Variant, engine: Engine) -> bool:
    if engine.builder >= 2 or engine.library != "tensorrt-rtx" or manifest.nms_iou is None:
        return False
    return (variant.outputs[0].shape[0] or 0) < SAFE_CANDIDATES


def incompatibility(engine: Engine, library: TensorRT, gpu: Gpu | None) -> str | None:
    """Why an engine does not fit this library or GPU, as the end of a sentence."""
    if (engine.library, engine.version) != (library.name, library.version):
        built, here = f"{engine.library} {engine.version}", f"{library.name} {library.version}"
        return f"was built by another TensorRT version, {built}; this machine has {here}"
    if gpu and engine.gpu and engine.gpu.name != gpu.name:
        return f"was built for {engine.gpu.name}, and this machine has {gpu.name}"
    return None


def whole_engine(package: Package, variant: Variant, precision: Precision, mode: Mode = "tuned") -> Engine:
    engine = variant.engine(precision, mode)
    if engine is None:
        size = f" for {variant.name}" if len(package.manifest.variants) > 1 else ""
        raise BadInput(
            f"{package.folder} has no {precision} engine{size}. "
            f"Build it: wtk build-engine {package.quoted} --precision {precision}"
        )
    if problem := staleness(package, variant, engine):
        raise unusable(package, engine, problem)
    return engine


def unusable(package: Package, engine: Engine, problem: str) -> BadInput:
    path = package.folder / engine.plan.file
    return BadInput(f"{path} {problem}. Rebuild it: {rebuild_command(package, engine)}")
