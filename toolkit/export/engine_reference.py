"""What a package keeps for checking its engines: the model's outputs on wtk's own photographs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.accuracy.reference import DITHERED, save_reference
from toolkit.accuracy.yardstick import Yardstick
from toolkit.export import batch_check, capture
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.passes.graphs import session_of
from toolkit.images.finding import ImageSource, are_bundled


def write_reference(path: Path, alone: SourceOutputs, images: ImageSource, int8: Path | None) -> None:
    """`alone` has the outputs on `images`. INT8 rounds far more than dithering does, so it is a rerun too."""
    if not are_bundled(images):
        alone = batch_check.run_source(alone.assembly, None)
    reruns = dict(zip(DITHERED, _dithered_runs(alone), strict=False))
    if reruns and int8:
        reruns["int8"] = session_of(int8).run(None, {capture.INPUT: alone.inputs})
    save_reference(path, alone.inputs, alone.outputs, reruns)


def yardstick(alone: SourceOutputs) -> Yardstick:
    return Yardstick(alone.results(alone.outputs), [alone.results(each) for each in _dithered_runs(alone)])


def _dithered_runs(alone: SourceOutputs) -> list[Sequence[np.ndarray]]:
    """The outputs with each pixel moved by up to one level. A raw head has no boxes to be moved."""
    assembly, random, runs = alone.assembly, np.random.default_rng(0), list[Sequence[np.ndarray]]()
    if assembly.reading.head == "raw":
        return runs
    # The graph finds the padding by its colour.
    is_image = (alone.inputs != assembly.canvas.padding).any(-1, keepdims=True)
    for _ in DITHERED:
        noise = random.integers(-1, 2, alone.inputs.shape, np.int16) * is_image
        dithered = (alone.inputs + noise).clip(0, 255).astype(np.uint8)
        runs.append(batch_check.run_each(assembly, list(dithered)).outputs)
    return runs
