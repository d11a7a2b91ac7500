"""The inputs and PyTorch results that a package keeps, so that an engine can be checked without torch.

The inputs are wtk's own photographs, never the user's. Reruns on them show which boxes rounding can move.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from toolkit.accuracy.matching import Result
from toolkit.accuracy.yardstick import Yardstick
from toolkit.images.fitting import Placement
from toolkit.package.literals import Head, Precision
from toolkit.package.manifest import Canvas, Manifest, TensorSpec, Variant
from toolkit.runtime.detections import Selection
from toolkit.runtime.limits import Limits, unwatched
from toolkit.runtime.nms import Rule, as_columns, finish
from toolkit.runtime.tasks import task_of

_BEST_ROWS = 1024  # a check looks at this many of an image's rows,
_CONFIDENT = 0.2  # and at any from this score


def as_results(
    outputs: Sequence[np.ndarray],
    specs: Sequence[TensorSpec],
    head: Head,
    rule: Rule | None,
    canvas: Canvas | None,
) -> list[Result]:
    """A batch of graph outputs, an image at a time, in the canvas's pixels."""
    if head == "raw":
        names = [spec.name for spec in specs]
        return [dict(zip(names, slot, strict=True)) for slot in zip(*outputs, strict=True)]
    # NMS on thousands of weak candidates would take longer than the model does.
    weakest = np.sort(as_columns(outputs)[1])[:, -_BEST_ROWS:][:, 0].clip(max=_CONFIDENT)
    return [*task_of(head).on_canvas(finish(outputs, rule, weakest.tolist()), _whole(canvas))]


def best_boxes(outputs: Sequence[np.ndarray], rule: Rule | None) -> Sequence[np.ndarray]:
    """As a graph with NMS inside would give them, with zeros after. All the candidates take megabytes."""
    if rule is None:
        return outputs
    final = finish(outputs, rule, [0] * len(outputs[0]))
    confident = (final.arrays[1] >= _CONFIDENT) & (np.arange(final.counts.max()) < final.counts[:, None])
    rows = max(min(_BEST_ROWS, outputs[0].shape[1]), confident.sum(1).max())
    padded = [np.zeros((len(each), rows, *each.shape[2:]), each.dtype) for each in final.arrays[:4]]
    for image, count in enumerate(np.minimum(final.counts, rows)):
        for target, source in zip(padded, final.arrays, strict=False):
            target[image, :count] = source[image, :count]
    return [*padded, *final.arrays[4:]]


def _whole(canvas: Canvas | None) -> Placement:
    return Placement(canvas.width, canvas.height) if canvas else Placement(0, 0)


REFERENCE = "reference.npz"
DITHERED = (
    "dithered1",
    "dithered2",
)  # the reruns that hold for every precision; any other is named for its own


def random_inputs(spec: TensorSpec, count: int) -> np.ndarray:
    """Stand-ins for a graph that takes no images."""
    shape = (count, *(side or 1 for side in spec.shape))
    return (np.random.default_rng(0).random(shape) * (255 if spec.dtype == "uint8" else 1)).astype(spec.dtype)


def save_reference(
    path: Path,
    inputs: np.ndarray,
    outputs: Sequence[np.ndarray],
    reruns: Mapping[str, Sequence[np.ndarray]] | None = None,
) -> None:
    named = {f"{name}_{at}": array for name, run in (reruns or {}).items() for at, array in enumerate(run)}
    np.savez_compressed(path, inputs, *outputs, allow_pickle=False, **named)


def read_arrays(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    inputs, *outputs = _series(path, "arr")
    return inputs, outputs


def _series(path: Path, name: str) -> list[np.ndarray]:
    with np.load(path) as archive:
        return [archive[key] for key in archive if key.startswith(f"{name}_")]


def as_returned(
    outputs: Sequence[np.ndarray], manifest: Manifest, variant: Variant, threshold: float = 0
) -> list[Result]:
    """A batch of graph outputs, as a detector would return them for images of the canvas's size."""
    whole, selections = [_whole(variant.canvas)] * len(outputs[0]), [Selection(threshold)] * len(outputs[0])
    with unwatched():
        return task_of(manifest.head).unpack(manifest, Limits(manifest), outputs, whole, selections)


def load_reference(
    path: Path, manifest: Manifest, variant: Variant, precision: Precision
) -> tuple[np.ndarray, Yardstick]:
    """The inputs, and what an engine of this precision is held to on them."""
    inputs, outputs = read_arrays(path)
    stored = filter(None, (_series(path, name) for name in (*DITHERED, precision)))
    reruns = [as_returned(each, manifest, variant) for each in stored]
    return inputs, Yardstick(as_returned(outputs, manifest, variant), reruns)
