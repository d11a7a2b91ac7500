"""Everything that differs between TensorRT 10.13+, TensorRT 11 and TensorRT-RTX."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsInt

from toolkit.errors import Unavailable, summarise
from toolkit.package.literals import Library
from toolkit.package.manifest import Gpu

_MODULES: dict[Library, str] = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_OLDEST = {"tensorrt": (10, 13, 2), "tensorrt-rtx": (1, 4)}  # tensorrt's first build for CUDA 13
NOT_INSTALLED = (
    "TensorRT is not installed. Install one: pip install tensorrt, or pip install 'tensorrt-rtx<1.7'"
)


@dataclass(frozen=True)
class TensorRT:
    name: Library
    version: str
    module: ModuleType
    logger: object
    errors: list[str]  # TensorRT explains a failure only to its logger

    @property
    def compiles_at_load(self) -> bool:
        """RTX builds without a GPU and compiles kernels at load; the others time kernels at build."""
        return self.name == "tensorrt-rtx"

    @property
    def builds_int8_convolutions(self) -> bool:
        return not self.compiles_at_load or _release(self.version) >= (1, 7)

    @property
    def most_profiles(self) -> int:
        """By default. `tensorrt` times kernels for one profile after another, at minutes each."""
        return 8 if self.compiles_at_load else 3

    def known_fault(self, gpu: Gpu) -> str | None:
        """What is reported of wrong results from this release on this GPU, with the way out."""
        if self.compiles_at_load and gpu.compute_capability == "7.5":
            return "On Turing GPUs TensorRT-RTX has no FP32 matrix product, and gives zeros. Install tensorrt"
        if not self.compiles_at_load and _release(self.version)[:2] in ((10, 14), (11, 1)):
            return (
                f"tensorrt {self.version} is reported to give wrong boxes for D-FINE and DEIM, in FP32 too. "
                "For such a model, install another release"
            )
        return None

    def explain(self) -> str:
        """What TensorRT has logged since the last call."""
        lines, self.errors[:] = list(dict.fromkeys(self.errors)), []
        return "; ".join(line.strip() for line in lines[:3])[:600] or "it gave no reason"

    def polygraphy(self) -> ModuleType:
        """`polygraphy.backend.trt`, driving this library."""
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if self.compiles_at_load else "0"
        return importlib.import_module("polygraphy.backend.trt")

    def builder_config(
        self, profiles: Sequence[object], on_gpu: bool, cache: Path | None, monitor: object
    ) -> object:
        """Polygraphy's loader of a builder config. Precision comes from the graph, never from a flag."""
        polygraphy = self.polygraphy()
        common = {"profiles": profiles, "progress_monitor": monitor}
        if self.compiles_at_load:
            rtx = importlib.import_module("polygraphy.backend.tensorrt_rtx")
            return rtx.CreateConfigRTX(use_gpu=on_gpu, **common)
        # TF32 is TensorRT's own default, which Polygraphy turns off.
        return polygraphy.CreateConfig(tf32=True, load_timing_cache=str(cache) if cache else None, **common)


class Contexts:
    """Makes execution contexts that bring no memory of their own, and holds RTX's kernel cache."""

    def __init__(self, library: TensorRT, engine: Any) -> None:
        trt = library.module
        self._engine, self._cache = engine, None
        self._argument = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library.compiles_at_load:
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._argument)
            # LAZY would run slow kernels first, and a CUDA graph would keep them for good.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._cache = config.create_runtime_cache()
            config.set_runtime_cache(self._cache)
            self._argument = config

    def create(self) -> Any:
        return self._engine.create_execution_context(self._argument)

    def load_kernels(self, content: bytes) -> bool:
        return self._cache is not None and bool(self._cache.deserialize(content))

    def save_kernels(self) -> bytes | None:
        content = None if self._cache is None else self._cache.serialize()
        return None if content is None else bytes(content)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:3]))


def installed() -> list[Library]:
    return [name for name, module in _MODULES.items() if importlib.util.find_spec(module)]


def choose(prefer: Library | None = None, has_gpu: bool = True) -> Library:
    """The library to use: `prefer` if it is installed, else `tensorrt` where it can work."""
    present = installed()
    if not present:
        raise Unavailable(NOT_INSTALLED)
    if not has_gpu:
        if "tensorrt-rtx" not in present:
            raise Unavailable(
                "tensorrt builds engines only on a GPU, and there is none. "
                "Build on the GPU host, or pip install 'tensorrt-rtx<1.7', which needs none."
            )
        return "tensorrt-rtx"
    return prefer if prefer in present else present[0]


@functools.cache
def import_library(name: Library) -> TensorRT:
    try:
        trt = importlib.import_module(_MODULES[name])
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} does not import ({summarise(error)}). Install it again.") from error
    if _release(trt.__version__) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise Unavailable(f"{name} {trt.__version__} is too old. Install {oldest} or later.")
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: SupportsInt, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR) and len(errors) < 100:
                errors.append(message)

    logger = Logger()
    # An engine that uses a plugin, such as RoiAlign, loads only once they are registered. RTX has none.
    if name == "tensorrt":
        trt.init_libnvinfer_plugins(logger, "")
    return TensorRT(name, trt.__version__, trt, logger, errors)
