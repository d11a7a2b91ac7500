"""Write one input size's INT8 graph: calibrate, and return layers to FP16 until the results hold."""

import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.accuracy.matching import THRESHOLD, match_results
from toolkit.errors import CheckFailed
from toolkit.export import batch_check
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.int8 import guard, placement
from toolkit.export.int8.calibration import ENOUGH, METHOD, Split, find_ranges
from toolkit.export.int8.quantizers import quantize
from toolkit.export.passes import graphs
from toolkit.export.passes.fp16 import to_half
from toolkit.export.passes.sessions import session_of
from toolkit.package.folder import describe
from toolkit.package.manifest import Calibration, Graph
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks import Result
from toolkit.sources.onnx_reading import count_quantized
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)

_FEW_BOXES = 50


def write_int8(
    full: Path, kept_fp32: Collection[str], alone: SourceOutputs, split: Split, progress: Progress
) -> Graph:
    """Beside `full`, the FP32 graph."""
    scratch, path, head = full.parent, full.with_name("model.int8.onnx"), alone.assembly.reading.head

    def inputs(paths: Sequence[Path], doing: str) -> Iterator[np.ndarray]:
        for done, image in enumerate(batch_check.check_inputs(alone.assembly, paths, 1, len(paths))):
            progress(doing, done / len(paths))
            yield image

    def results(graph: Path, paths: Sequence[Path], doing: str) -> list[Result]:
        session = session_of(graph)
        runs = (session.run(None, {"images": image[None]}) for image in inputs(paths, doing))
        found = (alone.results(outputs)[0] for outputs in runs)
        return [
            each[each.scores >= guard.WEAKEST] if isinstance(each, Detections) else each for each in found
        ]

    model = ir.load(full)
    graphs.infer_types(model)
    layers = tuple(placement.candidates(model.graph, kept_fp32))
    if not layers:
        raise CheckFailed("The model has no convolution that can be in INT8.")
    # Few images pass by chance, and the search fits itself to them. Then some of the others must hold too.
    checked, held = [*split.held_out, *split.calibrating][:ENOUGH], len(split.held_out)
    expected = results(full, checked, "running the images in fp32")
    sets = [range(held), range(held, len(checked))]
    boxes = [match_results(part, part).total for part in (expected[:held], expected[held:])]
    _require_boxes(boxes[0], expected, split)
    sets = [each for each, count in zip(sets, boxes, strict=True) if count]
    values = list(dict.fromkeys(placement.quantized_inputs(model.graph, layers).values()))
    peaks = find_ranges(model, values, lambda: inputs(split.calibrating, "calibrating int8"), scratch)
    counts = placement.multiplications(model, alone.inputs[0], scratch)
    to_half(half := ir.load(full), kept_fp32)
    graphs.save(half, half_path := scratch / "unquantized.onnx")

    def write(chosen: guard.LayerNames) -> tuple[ir.Model, Path | None]:
        quantize(quantized := ir.load(half_path), placement.shared_ranges(model.graph, chosen, peaks))
        return quantized, graphs.save(quantized, path)

    def try_layers(chosen: guard.LayerNames, places: Sequence[int]) -> guard.Int8Trial:
        write(chosen)
        doing = "checking" if places in sets else "looking for harm among"
        found = results(path, [checked[at] for at in places], f"{doing} {len(chosen)} int8 layers")
        trial = guard.judge([expected[at] for at in places], found)
        log.debug("With %d layers in INT8, from %s: %s.", len(chosen), chosen[0], trial)
        return trial

    returned, trial = guard.return_layers(layers, head, sets, try_layers)
    if not (chosen := tuple(name for name in layers if name not in returned)):
        raise CheckFailed(
            "INT8 changes the results too much, whichever layers go back to FP16. "
            f"The last try gave {trial}. It needs {guard.least_matched(head):.0%} matched, "
            f"and a change within {guard.MAX_SCORE_SHIFT}."
        )
    quantized, data = write(chosen)
    calibration = Calibration(
        method=METHOD,
        images=len(split.calibrating),
        sha256=split.sha256,
        held_out=len(split.held_out),
        score_shift=round(trial.score_shift, 4),
        arithmetic=round(sum(counts[name] for name in chosen) / sum(counts.values()), 4),
        returned=returned,
    )
    return Graph(
        onnx=describe(path),
        data=describe(data) if data else None,
        matched=trial.agreement.matched,
        kept_fp32=tuple(kept_fp32),
        quantization=count_quantized(list(quantized.graph)).model_copy(update={"calibration": calibration}),
    )


def _require_boxes(count: int, expected: Sequence[Result], split: Split) -> None:
    where = f"above {THRESHOLD} in the {len(split.held_out)} images that are held out"
    if not count:
        raise CheckFailed(
            f"INT8 cannot be checked: the model finds nothing {where}. Give --images that it works on."
        )
    if count < _FEW_BOXES and isinstance(expected[0], Detections):
        log.warning("INT8's check is weak: the model finds only %d boxes %s.", count, where)
