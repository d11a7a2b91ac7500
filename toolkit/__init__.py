"""Run a package that `wtk export` made: `toolkit.load(folder)`."""

import os
from typing import TYPE_CHECKING

from toolkit.errors import BadInput, CheckFailed, Overloaded, Unavailable, WtkError

if TYPE_CHECKING:
    from toolkit.runtime import Detections, Detector, Frame, frames, load

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "CheckFailed",
    "Detections",
    "Detector",
    "Frame",
    "Overloaded",
    "Unavailable",
    "WtkError",
    "frames",
    "load",
]

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        # Lazy, so that `wtk --help` does not wait for NumPy.
        if name in __all__:
            from toolkit import runtime

            return getattr(runtime, name)
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
