"""The images that INT8 is calibrated and checked on, and the ranges that ONNX Runtime finds on them."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.errors import BadInput, CheckFailed
from toolkit.export.passes.sessions import observing
from toolkit.images.finding import ImageSource, find_images
from toolkit.system.files import sha256

_PERCENTILE, _BINS, _TINY = 99.999, 2048, 1e-6
METHOD = f"percentile {_PERCENTILE}"
ENOUGH = 100
_MOST_CALIBRATING, _MOST_HELD_OUT = 500, 100


@dataclass(frozen=True)
class Split:
    calibrating: list[Path]
    held_out: list[Path]
    sha256: str  # of the contents of those that calibrate


def split_images(images: ImageSource) -> Split:
    """A third is held out. The order is that of their hashes: names play no part, and copies count once."""
    paths, most = find_images(images), _MOST_CALIBRATING + _MOST_HELD_OUT
    spread = [paths[at * len(paths) // most] for at in range(most)] if len(paths) > most else paths
    bundled = set(map(sha256, find_images(None)))
    by_hash = {digest: path for path in spread if (digest := sha256(path)) not in bundled}
    if len(by_hash) < 2:
        raise BadInput(
            f"INT8 takes its scales from your own images, and has {len(by_hash)}: "
            "copies count once, and the bundled photographs do not count. "
            f"Give --images with {ENOUGH} or more like those that the model will see."
        )
    order = sorted(by_hash)
    count = min(max(1, len(order) // 3), _MOST_HELD_OUT)
    digest = hashlib.sha256("".join(order[count:]).encode()).hexdigest()
    return Split([by_hash[each] for each in order[count:]], [by_hash[each] for each in order[:count]], digest)


def find_ranges(
    model: ir.Model, values: Sequence[ir.Value], inputs: Callable[[], Iterable[np.ndarray]], scratch: Path
) -> dict[str, float]:
    """The magnitude at which each value is clipped. Only one image's values are held at a time."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    names = [str(value.name) for value in values]
    collector = HistogramCollector("percentile", True, _BINS, _BINS, _PERCENTILE, "same")

    def collect(arrays: Iterable[np.ndarray]) -> None:
        with redirect_stdout(io.StringIO()):
            collector.collect(
                {
                    name: array.astype(np.float32, copy=False)
                    for name, array in zip(names, arrays, strict=True)
                }
            )

    with observing(model, values, scratch) as session:

        def runs() -> Iterator[list[np.ndarray]]:
            return (session.run(names, {model.graph.inputs[0].name: image[None]}) for image in inputs())

        # The first array fixes the bins' width. After a dark image, their number would have no bound.
        peaks = np.full(len(names), _TINY)
        for arrays in runs():
            peaks = np.maximum(peaks, [np.abs(array).max() for array in arrays])
        if not np.isfinite(peaks).all():
            raise CheckFailed(f"{names[np.isfinite(peaks).argmin()]} is not finite on some of the images.")
        collect(np.array([0, 1.001 * peak]) for peak in peaks)
        for arrays in runs():
            collect(arrays)
    with redirect_stdout(io.StringIO()):
        found = collector.compute_collection_result()
    # That is the lower edge of the bin that the percentile falls in.
    return {
        name: float(found[name][1]) + peak / _BINS for name, peak in zip(names, peaks.tolist(), strict=True)
    }
