"""Filling in what a caller of `toolkit.load` left open."""

import importlib.util
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from toolkit.errors import BadInput, did_you_mean
from toolkit.images.admission import MAX_PIXELS
from toolkit.package.batches import DEFAULT_BATCHES, MAX_BATCH
from toolkit.package.devices import split_device
from toolkit.package.folder import Package
from toolkit.package.literals import BACKENDS, PRECISIONS, BackendName, Device, Precision
from toolkit.package.manifest import Manifest
from toolkit.package.precisions import cannot_run, unasked
from toolkit.package.sizes import format_sizes, parse_sizes
from toolkit.package.stored_verdict import StoredVerdict, stored_verdict
from toolkit.runtime.backends import trt_library
from toolkit.runtime.detector import whole_number
from toolkit.runtime.gpu.cuda import FIRST_GPU, probe, require_gpu, unsupported
from toolkit.runtime.scheduling.queue import MAX_QUEUE

log = logging.getLogger(__name__)

PACKAGES = {"torch": "torch", "ort": "onnxruntime"}

BackendAndPrecision = tuple[BackendName, Precision]
WantedSizes = Iterable[Sequence[int] | str | int] | str | int | None


@dataclass(frozen=True)
class Choice:
    backend: BackendName
    precision: Precision
    device: Device
    max_batch: int
    max_queue: int = MAX_QUEUE
    max_pixels: int = MAX_PIXELS
    gpu: int = FIRST_GPU  # among the visible ones


def is_installed(backend: BackendName) -> bool:
    if backend == "trt":
        return bool(trt_library.installed())
    return importlib.util.find_spec(PACKAGES[backend]) is not None


def resolve_device(device: str, gpu: int = FIRST_GPU) -> Device:
    if device == "cuda" or (device == "auto" and unsupported(gpu)):
        require_gpu("Device cuda", gpu)
    return "cuda" if device != "cpu" and probe(gpu)[0] else "cpu"


def select(
    manifest: Manifest,
    ranking: Sequence[BackendAndPrecision],
    backend: BackendName | None,
    precision: Precision | None,
    device: Device,
    can_run: Callable[[BackendName], bool],
) -> BackendAndPrecision:
    """The one rule for what to run: the report's best that suits the request, else the likely fastest."""
    for ranked in ranking:
        # A comparison keeps no engine for a configuration that cannot win.
        is_unbuilt = ranked[0] == "trt" and ranked != ranking[0] and not manifest.engines(ranked[1])
        if backend in (None, ranked[0]) and precision in (None, ranked[1]) and not is_unbuilt:
            if backend or can_run(ranked[0]):
                return ranked
            log.warning("The report ranks %s %s higher, but that backend is not available here.", *ranked)
    wanted = [precision] if precision else unasked(manifest.precisions, device)
    built = [each for each in wanted if manifest.engines(each)]
    if backend is None:
        needs_trt = device == "cuda" and (cannot_run("ort", wanted[0], device) or (built and can_run("trt")))
        backend = "trt" if needs_trt else "ort"
    if precision is None and backend == "torch":  # it runs the package's own program, in either precision
        usual = [each for each in wanted if not cannot_run(backend, each, device)]
        wanted = usual if usual and device == "cuda" and not manifest.outgrows_fp16 else ["fp32"]
    chosen = (built if backend == "trt" and built else wanted)[0]
    if why := cannot_run(backend, chosen, device):
        raise BadInput(f"{why} Choose another backend, device or precision.")
    return backend, chosen


def choose(
    package: Package,
    backend: BackendName | None,
    precision: Precision | None,
    device: str,
    max_batch: int | None,
) -> Choice:
    _one_of("backend", backend, BACKENDS)
    _one_of("precision", precision, PRECISIONS)
    device, index = split_device("device", device)
    index = index or FIRST_GPU
    if max_batch is not None:
        whole_number("max_batch", max_batch, MAX_BATCH)
    if backend == "trt" and device == "cpu":
        raise BadInput("TensorRT does not run on the CPU. Use device='cuda', or backend='ort'.")
    where = "cuda" if backend == "trt" else resolve_device(device, index)
    if where == "cpu" and device == "auto":
        log.warning("Running on the CPU: %s. Pass device='cpu' to silence this warning.", probe()[1])
    refuse_unbatched(package)
    refuse_over_fixed_batch(package, max_batch)

    verdict = StoredVerdict()
    if backend is None or precision is None:
        gpu = probe(index)[0] if where == "cuda" else None
        verdict = stored_verdict(package, gpu.name if gpu else None)
    ranking = [(each.backend, each.precision) for each in verdict.ranking]
    selected = select(package.manifest, ranking, backend, precision, where, is_installed)
    if selected in ranking and backend is None and not verdict.recommended:
        log.warning("Nothing in the report is inside its budgets, so this runs the closest configuration.")
    # The report's cold start and memory hold only for the sizes that it warmed.
    measured = verdict.max_batch if selected in ranking else None
    engines = package.manifest.engines(selected[1]) if selected[0] == "trt" else []
    largest = min(
        (each.batches[-1] for each in engines),
        default=package.manifest.fixed_batch or measured or DEFAULT_BATCHES[-1],
    )
    return Choice(*selected, where, int(max_batch or min(largest, measured or largest)), gpu=index)


def at_sizes(package: Package, sizes: WantedSizes) -> Package:
    """The package with only these of its input sizes."""
    if sizes is None:
        return package
    present = package.manifest.sizes
    if isinstance(sizes, list | tuple) and tuple(sizes) in present:
        sizes = [tuple(sizes)]
    given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes]
    texts = ("x".join(map(str, each)) if isinstance(each, list | tuple) else str(each) for each in given)
    wanted = {size for text in texts for size in parse_sizes(text, "sizes")}
    if not wanted or not wanted <= set(present):
        raise BadInput(
            f"sizes is {sizes!r}, and {package.folder} has {format_sizes(present) or 'no input size'} "
            "(height x width). Choose among those, or export again with --size."
        )
    variants = zip(present, package.manifest.variants, strict=True)
    return package.only(*(variant for size, variant in variants if size in wanted))


def refuse_unbatched(package: Package) -> None:
    for output in (output for each in package.manifest.variants for output in each.outputs):
        if None in output.shape:
            raise BadInput(
                f"The output {output.name!r} of {package.folder} has no fixed shape for each image, so wtk "
                "cannot run it. Export the model without its own post-processing."
            )


def refuse_over_fixed_batch(package: Package, batch: int | None) -> None:
    if batch and (fixed := package.manifest.fixed_batch) and batch > fixed:
        raise BadInput(
            f"{package.folder} has a fixed batch size of {fixed}, so it takes no batch of {batch}. Ask for "
            f"{fixed} at most, or export the model's ONNX file with a dynamic batch axis."
        )


def _one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value is not None and value not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise BadInput(f"{name} is {value!r}.{did_you_mean(value, allowed)} Use one of {listed}.")


def lacks(backend: BackendName, device: Device) -> str | None:
    """What this machine lacks for a backend."""
    if backend == "trt" and device == "cpu":
        return f"TensorRT runs only on an NVIDIA GPU, and {probe()[1] or '--device cpu was given'}."
    if is_installed(backend):
        return None
    return trt_library.NOT_INSTALLED if backend == "trt" else f"{PACKAGES[backend]} is not installed."
