"""The inputs and PyTorch results that a package keeps, so that an engine can be checked without torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit.accuracy.matching import Result
from toolkit.images.fitting import Placement
from toolkit.package.literals import Head
from toolkit.package.manifest import Manifest, Tensor
from toolkit.runtime.detections import Detections, unpack


def as_results(
    outputs: Sequence[np.ndarray], specs: Sequence[Tensor], head: Head, nms_iou: float | None
) -> list[Result]:
    """A batch of graph outputs, an image at a time, in the canvas's pixels."""
    slots = zip(*outputs, strict=True)
    if head == "raw":
        return [{spec.name: array for spec, array in zip(specs, slot, strict=True)} for slot in slots]
    return [unpack(Detections(*slot), 0, nms_iou) for slot in slots]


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
    inputs, outputs = read_arrays(path)
    results = as_results(outputs, manifest.outputs, manifest.head, manifest.nms_iou)
    if manifest.head != "raw":
        # As a detector would return them.
        clip = Placement(width=inputs.shape[2], height=inputs.shape[1]).to_image
        results = [
            replace(found, boxes=clip(found.boxes)).take(slice(manifest.max_detections))
            for found in results
            if isinstance(found, Detections)
        ]
    return inputs, results
