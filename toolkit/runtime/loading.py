"""`toolkit.load`: from a package to a detector that is warm at every batch size."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from PIL import Image

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.images.admission import MAX_PIXELS
from toolkit.package.devices import check_decode
from toolkit.package.folder import Package, open_package
from toolkit.package.literals import BackendName, Decode, Precision
from toolkit.package.manifest import Variant
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.choice import Choice, WantedSizes, at_sizes, choose, is_installed
from toolkit.runtime.detector import Detector, whole_number
from toolkit.runtime.engines import incompatibility, unusable, whole_engine
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.jpeg import JpegDecoder
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.runtime.scheduling.crew import FORKED
from toolkit.runtime.scheduling.lane import Lane
from toolkit.runtime.scheduling.queue import MAX_QUEUE
from toolkit.runtime.tasks import task_of
from toolkit.runtime.warming import further_lanes, warm
from toolkit.system.progress import Progress, silent
from toolkit.system.threads import submit

log = logging.getLogger(__name__)

Mark = Callable[[str], None]  # told the name of each cold-start phase as it ends
_Open = Callable[[Package, Variant, Choice, Mark, Workspace], Backend]

_STARTED_IN: dict[str, int] = {}  # the process that first used each library


def load(
    package: str | os.PathLike[str],
    backend: BackendName | None = None,
    *,
    precision: Precision | None = None,
    device: str = "auto",
    max_batch: int | None = None,
    decode: Decode = "auto",
    sizes: WantedSizes = None,
    max_queue: int = MAX_QUEUE,
    max_pixels: int = MAX_PIXELS,
) -> Detector:
    """Load a package, and return once every batch size up to `max_batch` has run.

    backend: "trt", "ort" or "torch". By default the report's recommendation, else the fastest present.
    precision: "fp32", "fp16" or "int8". By default the recommendation's, else FP16 on a GPU, FP32 on a CPU.
    device: "cuda", "cuda:1" and so on, "cpu", or "auto", which warns if it finds no GPU.
    max_batch: longer lists are split. By default the engine's largest size, else 8.
    decode: where JPEG files are decoded: "gpu", "cpu" or "auto", which notes it if the GPU cannot.
    sizes: which of the package's input sizes to load, as `[(height, width), ...]` or as --size has them.
    max_queue: how many requests may wait, before `submit` raises `Overloaded`.
    max_pixels: the most that an image file may have. It also bounds the memory that decoding takes.
    """
    opened = open_package(Path(package))
    narrowed = at_sizes(opened, sizes)
    choice = choose(opened, backend, precision, device, max_batch)
    choice = replace(choice, max_queue=whole_number("max_queue", max_queue, 1_000_000))
    choice = replace(choice, max_pixels=pixel_limit("max_pixels", max_pixels))
    _refuse_fork(choice)
    try:
        detector = open_detector(narrowed, choice, decode)
    except BadInput:
        # Another command may have replaced the files since the manifest was read.
        if open_package(opened.folder) == opened:
            raise
        return load(
            package,
            backend,
            precision=precision,
            device=device,
            max_batch=max_batch,
            decode=decode,
            sizes=sizes,
            max_queue=max_queue,
            max_pixels=max_pixels,
        )
    for note in detector.notes:
        log.warning("%s", note)
    return detector


def pixel_limit(name: str, value: int) -> int:
    pixels, pillows = whole_number(name, value, 2**32), 2 * (Image.MAX_IMAGE_PIXELS or 2**32)
    if pixels > max(pillows, MAX_PIXELS):
        raise BadInput(
            f"{name} is {pixels:,}, and Pillow refuses over {pillows:,} pixels. Lower it, or in your program "
            "raise PIL.Image.MAX_IMAGE_PIXELS first."
        )
    return pixels


def open_detector(
    package: Package, choice: Choice, decode: Decode, progress: Progress = silent, batches: Sequence[int] = ()
) -> Detector:
    """Warm at `batches`, or at every batch size."""
    check_decode(decode)
    is_on_gpu, takes_images = choice.device == "cuda", task_of(package.manifest.head).has_boxes
    if decode == "gpu" and not (is_on_gpu and takes_images):
        why = "this package has a raw head" if is_on_gpu else "the model runs on the CPU"
        raise (BadInput if is_on_gpu else Unavailable)(
            f"Decoding on the GPU was asked for, and {why}. Decode on the cpu."
        )
    with cuda.LOADING if is_on_gpu else nullcontext(), ThreadPoolExecutor(1, "wtk-load") as pool:
        decodes_on_gpu = is_on_gpu and takes_images and decode != "cpu"
        # Mostly a wait, so it overlaps reading the model. It must end before any capture begins.
        starting = (
            submit(pool, functools.partial(start_decoder, decode=decode), choice.gpu)
            if decodes_on_gpu
            else None
        )
        runner = open_backend(package, choice)
        try:
            decoder, notes = starting.result() if starting else (None, [])
        except Unavailable:
            runner.close()
            raise
        return warm_detector(runner, package, choice, progress, batches, decoder, notes)


def start_decoder(gpu: int, decode: Decode) -> tuple[JpegDecoder | None, list[str]]:
    """The GPU's JPEG decoders or, under "auto", a note of why there are none."""
    try:
        return JpegDecoder(gpu), []
    except Unavailable as error:
        if decode == "gpu":
            raise Unavailable(f"Files cannot be decoded on the GPU: {error}.") from error
        return None, [f"Files are decoded on the CPU, which is slower: {error}."]


def _refuse_fork(choice: Choice) -> None:
    """ONNX Runtime on the CPU starts new threads for each session. CUDA and PyTorch start once a process."""
    for library in {choice.device, choice.backend} & {"cuda", "torch"}:
        if _STARTED_IN.setdefault(library, os.getpid()) != os.getpid():
            raise Unavailable(f"A detector was loaded {FORKED}")


def open_backend(package: Package, choice: Choice, mark: Mark = silent, use_cache: bool = True) -> Backends:
    if choice.backend != "trt" and not is_installed(choice.backend):
        wheel = "torch" if choice.backend == "torch" else "onnxruntime-gpu"
        raise Unavailable(f"The {choice.backend} backend is not installed. Install it: pip install {wheel}")
    trt = functools.partial(_open_trt, use_cache=use_cache)
    openers: dict[BackendName, _Open] = {"trt": trt, "ort": _open_ort, "torch": _open_torch}
    workspace = Workspace(choice.gpu)
    open_one = openers[choice.backend]
    return Backends(package.manifest, lambda each: open_one(package, each, choice, mark, workspace), mark)


def start_device(choice: Choice, mark: Mark, start_library: Callable[[], None] | None = None) -> None:
    """End the imports phase, and do the CUDA one."""
    mark("imports")
    if choice.device == "cuda":
        cuda.require_gpu(f"The {choice.backend} backend on cuda", choice.gpu)
        cuda.primary_context(choice.gpu)
        if start_library:
            start_library()
    mark("cuda")


def _open_trt(
    package: Package, variant: Variant, choice: Choice, mark: Mark, workspace: Workspace, use_cache: bool
) -> Backend:
    from toolkit.runtime.backends.trt import TrtBackend

    mark("imports")
    with cuda.starting(choice.gpu):
        record = whole_engine(package, variant, choice.precision)
        mark("load")
        library = trt_library.import_library(trt_library.choose(record.library))
        mark("imports")
    if problem := incompatibility(record, library, cuda.probe(choice.gpu)[0]):
        raise unusable(package, record, problem)
    mark("cuda")
    start_device(choice, mark)
    return TrtBackend(package, variant, record, library, workspace, use_cache)


def _open_ort(
    package: Package, variant: Variant, choice: Choice, mark: Mark, workspace: Workspace
) -> Backend:
    from toolkit.runtime.backends.ort import OrtCudaBackend, OrtSessionBackend
    from toolkit.runtime.backends.ort_session import cpu_session, load_cuda_libraries

    start_device(choice, mark, load_cuda_libraries)
    model = package.onnx(variant, choice.precision)
    if choice.device == "cuda":
        return OrtCudaBackend(model, package.manifest, variant, workspace)
    return OrtSessionBackend(cpu_session(model), variant)


def _open_torch(
    package: Package, variant: Variant, choice: Choice, mark: Mark, workspace: Workspace
) -> Backend:
    if variant.torch is None:
        raise BadInput(
            f"{package.folder} was made from an ONNX file, so PyTorch cannot run it. Use ort or trt."
        )
    from toolkit.runtime.backends.torch import (
        TorchCudaBackend,
        TorchModuleBackend,
        packaged_forward,
        start_cuda,
    )

    start_device(choice, mark, start_cuda)
    forward = packaged_forward(package.exported(variant.torch), choice.device, choice.precision, choice.gpu)
    on_gpu = choice.device == "cuda"
    runner = (
        TorchCudaBackend(forward, package.manifest, variant, workspace)
        if on_gpu
        else TorchModuleBackend(forward, "cpu")
    )
    if choice.precision == "fp16" and package.manifest.outgrows_fp16:
        runner.notes.append(
            "This model has values outside FP16's range, which only ort and trt keep in FP32."
        )
    return runner


def as_detector(runner: Backends, package: Package, choice: Choice) -> Detector:
    return Detector([Lane(runner, range(1, choice.max_batch + 1))], package.manifest, **vars(choice))


def warm_detector(
    runner: Backends,
    package: Package,
    choice: Choice,
    progress: Progress = silent,
    batches: Sequence[int] = (),
    decoder: JpegDecoder | None = None,
    notes: Sequence[str] = (),
    has_twins: bool = True,
) -> Detector:
    """With `batches`, no other batch size is warm. `has_twins` gives it further lanes where they pay."""
    manifest = package.manifest
    # A call of mixed shapes splits into batches of any size.
    if len(manifest.variants) > 1 or not batches:
        batches = range(1, choice.max_batch + 1)
    with ExitStack() as unowned:
        if decoder:
            unowned.callback(decoder.close)
        unowned.callback(runner.close)
        runner.prepare(batches, progress)
        lanes = [Lane(runner, range(1, choice.max_batch + 1))]
        try:
            for lane in further_lanes(runner, manifest, choice.gpu, progress) if has_twins else ():
                unowned.callback(lane.backends.close)
                lanes.append(lane)
        except Exception as error:  # each library has its own for too little memory
            streams = "one CUDA stream" if len(lanes) == 1 else f"{len(lanes)} CUDA streams"
            notes = [*notes, f"Batches run on {streams}, since another failed: {summarise(error)}."]
        detector = Detector(lanes, manifest, **vars(choice), decoder=decoder, notes=notes)
        unowned.pop_all()
    warm(detector, manifest, batches, progress)
    return detector
