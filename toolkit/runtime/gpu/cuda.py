"""The few CUDA driver calls that the runtime needs, with errors raised."""

import ctypes
import functools
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from toolkit.errors import Unavailable, WtkError
from toolkit.package.manifest import Gpu

Handle = TypeVar("Handle")

FIRST_GPU = 0  # of the visible ones: the one that is used unless another is asked for

# Loading synchronizes the whole device, which spoils any capture. So one detector loads at a time.
LOADING = threading.RLock()


class CudaError(WtkError):
    pass


@functools.cache
def _driver() -> Any:
    """NVIDIA's bindings. They give up the GIL, as any call must: it may wait for another thread's."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: object) -> Any:
    status, *values = getattr(_driver(), name)(*arguments)
    if status:
        check(name, status)
    return values[0] if values else None


def check(name: str, status: int) -> None:
    if status:
        raise CudaError(f"{name} failed with {_driver().CUresult(status).name}")


def entry_point(symbol: str) -> Callable[..., int]:
    """A function of the driver, for C to call."""
    return getattr(ctypes.CDLL("libcuda.so.1"), symbol)


@functools.cache
def probe(index: int = FIRST_GPU) -> tuple[Gpu | None, str]:
    """The visible GPU of this index, or why there is none."""
    try:
        call("cuInit", 0)
    except ImportError:
        return None, "cuda-bindings is not installed"
    except CudaError as error:
        absent = "NO_DEVICE" in str(error)
        return None, "no NVIDIA GPU is visible" if absent else f"the NVIDIA driver does not start: {error}"
    except (RuntimeError, OSError):
        return None, "this machine has no NVIDIA driver"
    if index >= (count := call("cuDeviceGetCount")):
        return None, f"there is no cuda:{index} among the {count} visible, which are counted from 0"
    device, attribute = call("cuDeviceGet", index), _driver().CUdevice_attribute
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    version = call("cuDriverGetVersion")
    gpu = Gpu(
        name=call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(),
        compute_capability=f"{major}.{minor}",
        memory_mb=call("cuDeviceTotalMem", device) >> 20,
        cuda=f"{version // 1000}.{version % 1000 // 10}",
        uuid=f"GPU-{uuid.UUID(bytes=bytes(call('cuDeviceGetUuid', device).bytes))}",
    )
    return gpu, ""


@functools.cache
def old_driver() -> str | None:
    """What is wrong with a driver from before CUDA 13, and the way out."""
    version = ctypes.c_int()
    with suppress(OSError):
        entry_point("cuDriverGetVersion")(ctypes.byref(version))
    if not 0 < version.value < 13000:
        return None
    return (
        f"The NVIDIA driver supports CUDA {version.value // 1000}.{version.value % 1000 // 10}, and wtk's "
        "libraries need CUDA 13. Install driver 580 or later, "
        "or on a data centre GPU NVIDIA's cuda-compat-13 "
        "package. To run without the GPU, choose the cpu device."
    )


def old_gpu(index: int = FIRST_GPU) -> str | None:
    """What is wrong with a GPU from before Turing, and the way out."""
    gpu = probe(index)[0]
    if gpu is None or float(gpu.compute_capability) >= 7.5:
        return None
    return (
        f"{gpu.name} has compute capability {gpu.compute_capability}, and wtk's libraries need CUDA 13, "
        "which runs on nothing older than Turing (7.5). Use a T4, an RTX 20 or a later GPU. "
        "To run without the GPU, choose the cpu device."
    )


def unsupported(index: int = FIRST_GPU) -> str | None:
    """Why wtk cannot use this machine's GPU. The GPU comes first, since no driver mends that."""
    return old_gpu(index) or old_driver()


def require_gpu(what: str, index: int = FIRST_GPU) -> Gpu:
    if cause := unsupported(index):
        raise Unavailable(cause)
    gpu, why = probe(index)
    if gpu is None:
        raise Unavailable(
            f"{what} needs a GPU, and {why}. Run where nvidia-smi lists one, "
            "or use the torch or ort backend on the CPU."
        )
    return gpu


@functools.cache
def primary_context(index: int = FIRST_GPU) -> int:
    """The context that PyTorch, ONNX Runtime and TensorRT share. It lives as long as the process."""
    require_gpu("CUDA", index)
    return int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index)))


@contextmanager
def context(index: int) -> Iterator[None]:
    """As `with stream`, for code that has none."""
    call("cuCtxPushCurrent", primary_context(index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def device_of(address: int) -> int:
    require_gpu("A tensor")  # which starts the driver
    return call(
        "cuPointerGetAttribute", _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )


@contextmanager
def starting(index: int) -> Iterator[None]:
    """Start CUDA while the block runs: it is mostly a wait. The next call to it reports any failure."""

    def start() -> None:
        with suppress(WtkError):
            primary_context(index)

    thread = threading.Thread(target=start, name="wtk-cuda")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def preload(*libraries: str) -> list[str]:
    """Load NVIDIA libraries from wherever pip or the system put them. Returns the paths found."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    paths = []
    for name in libraries:
        # Whoever needs a library that is missing gives the better message.
        with suppress(RuntimeError, OSError, ValueError):
            paths.append(load_nvidia_dynamic_lib(name).abs_path)
    return [path for path in paths if path]


@dataclass(frozen=True)
class CudaGraph:
    """Calling it enqueues one replay."""

    executable: int
    stream: int

    def __call__(self) -> None:
        call("cuGraphLaunch", self.executable, self.stream)


class Stream:
    """A CUDA stream, and the memory and graphs made for it. Use it inside `with`, on any thread."""

    def __init__(self, gpu: int = FIRST_GPU) -> None:
        self.gpu, self.context = gpu, primary_context(gpu)
        self._owned, self._modules = ExitStack(), dict[bytes, object]()
        with self:
            flags = int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.handle = int(self._own(call("cuStreamCreate", flags), "cuStreamDestroy"))
            self._events = [self.event(), self.event()]
            self.sleeper = self.event(sleeps=True)

    def __enter__(self) -> None:
        # Pushed, not set: the caller's thread may be working on another GPU.
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent")

    def _own(self, resource: Handle, release: str) -> Handle:
        self._owned.callback(getattr(_driver(), release), resource)
        return resource

    def on_close(self, release: Callable[[], object]) -> None:
        """Call `release` before anything that was made until now is freed."""
        self._owned.callback(release)

    def event(self, sleeps: bool = False) -> int:
        """A thread that waits for an event spins, unless it `sleeps`, which frees a core and wakes later."""
        return int(self._own(call("cuEventCreate", int(sleeps)), "cuEventDestroy"))

    def device_memory(self, size: int) -> int:
        return int(self._own(call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned_memory(self, size: int) -> np.ndarray:
        address = int(self._own(call("cuMemHostAlloc", size, 0), "cuMemFreeHost"))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def kernel(self, ptx: bytes, name: str) -> int:
        if ptx not in self._modules:
            self._modules[ptx] = self._own(call("cuModuleLoadData", ptx + b"\0"), "cuModuleUnload")
        return int(call("cuModuleGetFunction", self._modules[ptx], name.encode()))

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def drain(self) -> None:
        """Let a batch that nobody waits for end, before what it uses is freed."""
        with self, suppress(CudaError):
            self.wait()

    def capture(self, enqueue: Callable[[], None]) -> CudaGraph:
        """Record what `enqueue` does."""
        mode = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self.handle, mode)
        try:
            enqueue()
        finally:
            graph = self._own(call("cuStreamEndCapture", self.handle), "cuGraphDestroy")
        executable = self._own(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        return CudaGraph(int(executable), self.handle)

    def time_ms(self, enqueue: Callable[[], None]) -> float:
        start, end = self._events
        call("cuEventRecord", start, self.handle)
        enqueue()
        call("cuEventRecord", end, self.handle)
        self.wait()
        return call("cuEventElapsedTime", start, end)

    def close(self) -> None:
        with self:
            self._owned.close()
