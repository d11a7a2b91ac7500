"""The inputs and PyTorch results that a package keeps, so that an engine can be checked without torch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.accuracy.matching import Result
from toolkit.images.fitting import Placement
from toolkit.package.literals import Head
from toolkit.package.manifest import Canvas, Manifest, Tensor
from toolkit.runtime.detections import Selection
from toolkit.runtime.tasks import task_of


def as_results(
    outputs: Sequence[np.ndarray],
    specs: Sequence[Tensor],
    head: Head,
    nms_iou: float | None,
    canvas: Canvas | None,
) -> list[Result]:
    """A batch of graph outputs, an image at a time, in the canvas's pixels."""
    return task_of(head).on_canvas(outputs, specs, _whole(canvas), nms_iou)


def _whole(canvas: Canvas | None) -> Placement:
    return Placement(canvas.width, canvas.height) if canvas else Placement(0, 0)


REFERENCE = "reference.npz"


def random_inputs(spec: Tensor, count: int) -> np.ndarray:
    """Stand-ins for a graph that takes no images."""
    shape = (count, *(side or 1 for side in spec.shape))
    return (np.random.default_rng(0).random(shape) * (255 if spec.dtype == "uint8" else 1)).astype(spec.dtype)


def save_reference(path: Path, inputs: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
    np.savez_compressed(path, inputs, *outputs)


def read_arrays(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    with np.load(path) as archive:
        inputs, *outputs = (archive[f"arr_{index}"] for index in range(len(archive)))
    return inputs, outputs


def load_reference(path: Path, manifest: Manifest) -> tuple[np.ndarray, list[Result]]:
    """The results are as a detector would return them."""
    inputs, outputs = read_arrays(path)
    whole, task = [_whole(manifest.canvas)] * len(inputs), task_of(manifest.head)
    return inputs, task.unpack(manifest, outputs, whole, Selection(0))
