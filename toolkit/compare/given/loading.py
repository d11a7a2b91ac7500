"""Opening an engine that wtk did not build, or saying why it does not load."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit.errors import BadInput
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.trt_library import TensorRT
from toolkit.runtime.gpu import cuda

_RTX_MAGIC = b"vtrt"  # tensorrt's plans begin with another letter


def read_plan(path: Path) -> tuple[Mapping[str, Any], bytes]:
    """Ultralytics puts a length and that much JSON before the plan."""
    content = path.read_bytes()
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] == b"{" and end <= len(content):
        with suppress(ValueError):
            return json.loads(content[4:end]), content[end:]
    return {}, content


def looks_like_a_plan(plan: bytes) -> bool:
    return plan[1:4] == b"trt"


def not_an_engine(path: Path) -> BadInput:
    return BadInput(
        f"{path} is not a TensorRT engine. Give --engine a serialized engine, and the model first."
    )


def library_for(plan: bytes) -> TensorRT:
    return trt_library.import_library(trt_library.choose("tensorrt-rtx" if _is_rtx(plan) else "tensorrt"))


def deserialize(path: Path, plan: bytes, library: TensorRT) -> tuple[Any, Any]:
    """The runtime, which must outlive the engine, and the engine."""
    runtime = library.module.Runtime(library.logger)
    if (engine := runtime.deserialize_cuda_engine(plan)) is not None:
        return runtime, engine
    if not looks_like_a_plan(plan):
        raise not_an_engine(path)
    reason, gpu = library.explain(), cuda.require_gpu("--engine")
    if _is_rtx(plan) != library.compiles_at_load:
        builder = "tensorrt-rtx" if _is_rtx(plan) else "tensorrt"
        cause = f"It was likely built by {builder}. Install the release that built it."
    elif "plugin" in reason.lower():
        cause = "It needs a plugin, and wtk loads only TensorRT's own. Build it without that."
    else:
        cause = (
            "An engine loads only if it is whole, with the release and on the kind of GPU that built it. "
            "Compare on the machine that runs it, or build it again here."
        )
    raise BadInput(
        f"{path} cannot be loaded by {library.name} {library.version} on {gpu.name}: {reason}. {cause}"
    )


def _is_rtx(plan: bytes) -> bool:
    return plan.startswith(_RTX_MAGIC)
