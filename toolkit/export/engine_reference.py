"""What a package keeps for checking its engines: the model's outputs on wtk's own photographs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.accuracy.reference import DITHERED, best_boxes, save_reference
from toolkit.accuracy.yardstick import Yardstick
from toolkit.export import batch_check, capture
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.passes.sessions import session_of
from toolkit.images.finding import ImageSource, are_bundled

DitheredRuns = list[Sequence[np.ndarray]]  # each has the graph's outputs


def run_photographs(
    alone: SourceOutputs, images: ImageSource, graph: Path
) -> tuple[SourceOutputs, DitheredRuns]:
    """The model's outputs on them, and its reruns. `alone` has the outputs on `images`."""
    if not are_bundled(images):
        alone = batch_check.run_source(alone.assembly, None)
    return alone, _dithered_runs(alone, graph)


def write_reference(
    path: Path, photographs: SourceOutputs, dithered: DitheredRuns, int8: Path | None
) -> None:
    """INT8 rounds far more than dithering does, so its graph gives a rerun of its own."""
    reruns = dict(zip(DITHERED, dithered, strict=False))
    if reruns and int8:
        reruns["int8"] = session_of(int8).run(None, {capture.INPUT: photographs.inputs})
    rule = photographs.assembly.reading.rule
    reruns = {name: best_boxes(outputs, rule) for name, outputs in reruns.items()}
    save_reference(path, photographs.inputs, best_boxes(photographs.outputs, rule), reruns)


def yardstick(alone: SourceOutputs, graph: Path) -> Yardstick:
    reruns = _dithered_runs(alone, graph)
    return Yardstick(alone.results(alone.outputs), [alone.results(each) for each in reruns])


def _dithered_runs(alone: SourceOutputs, graph: Path) -> DitheredRuns:
    """With each pixel moved by up to one level. `graph` is proven to be the model, and runs twice as fast."""
    if alone.assembly.reading.head == "raw":  # it has no boxes to be moved
        return []
    session, random, runs = session_of(graph), np.random.default_rng(0), []
    # The graph finds the padding by its colour.
    is_image = (alone.inputs != alone.assembly.canvas.padding).any(-1, keepdims=True)
    for _ in DITHERED:
        noise = random.integers(-1, 2, alone.inputs.shape, np.int16) * is_image
        runs.append(session.run(None, {capture.INPUT: (alone.inputs + noise).clip(0, 255).astype(np.uint8)}))
    return runs
