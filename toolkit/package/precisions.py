"""What differs between precisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from toolkit.errors import BadInput
from toolkit.package.literals import PRECISIONS, BackendName, Device, Head, Precision


@dataclass(frozen=True)
class Traits:
    floor: float  # the least share of the reference's boxes that it must match
    detr_floor: float  # in crowds, DETR swaps many boxes at INT8's noise, with no loss in mAP
    opset: int
    runners: dict[Device, tuple[BackendName, ...]]
    is_default: bool  # whether it is exported and run without being asked for
    marker: str  # in charts


_EVERY: dict[Device, tuple[BackendName, ...]] = {"cuda": ("trt", "ort", "torch"), "cpu": ("ort", "torch")}
# Opset 18 is the newest for which ONNX Runtime has all its CUDA kernels. Scales in FP16 need 19.
TRAITS: dict[Precision, Traits] = {
    "fp32": Traits(0.98, 0.98, 18, _EVERY, True, "s"),
    "fp16": Traits(0.95, 0.95, 18, _EVERY, True, "o"),
    "int8": Traits(0.90, 0.70, 19, {"cuda": ("trt",), "cpu": ("ort",)}, False, "D"),
}
DEFAULTS = tuple(name for name in PRECISIONS if TRAITS[name].is_default)


def floor_of(precision: Precision, head: Head | None) -> float:
    return TRAITS[precision].detr_floor if head and head.startswith("detr") else TRAITS[precision].floor


def widest_first(precisions: Iterable[Precision]) -> list[Precision]:
    return sorted(set(precisions), key=PRECISIONS.index)


def wider_than(precision: Precision) -> tuple[Precision, ...]:
    """The nearest first."""
    return PRECISIONS[: PRECISIONS.index(precision)][::-1]


def unasked(present: Iterable[Precision], device: Device) -> list[Precision]:
    """Those that may run without being asked for, with the likely fastest first. Any may if it is alone."""
    every = widest_first(present)
    usual = [each for each in every if TRAITS[each].is_default] or every
    return usual[::-1] if device == "cuda" else usual


def cannot_run(backend: BackendName, precision: Precision, device: Device) -> str | None:
    """Why not, if a backend that runs on this device has no such arithmetic there."""
    runners = TRAITS[precision].runners
    if backend in runners[device] or backend not in _EVERY[device]:
        return None
    return (
        f"{precision.upper()} runs in {' or '.join(runners['cuda'])} on a GPU, "
        f"and in {' or '.join(runners['cpu'])} on the CPU."
    )


def graphs_to_write(model: object, asked: Sequence[Precision], own: Precision) -> Sequence[Precision]:
    """For a model whose weights are in `own`. Only FP32 can become another precision."""
    if own != "fp32" and set(asked) - {own}:
        raise BadInput(
            f"{model} is {own.upper()} already, and precision comes from the graph. Use --precision {own}."
        )
    return asked if own == "fp32" else [own]
