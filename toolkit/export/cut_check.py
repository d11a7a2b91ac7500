"""Hold a graph that was cut before its NMS against the file as it came."""

import logging
from collections.abc import Sequence

import torch

from toolkit.accuracy.matching import Agreement, Result, match_boxes
from toolkit.accuracy.reference import as_results
from toolkit.errors import CheckFailed, summarise
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.layouts.finished import Finished
from toolkit.export.layouts.layout import Misfit, NamedOutputs
from toolkit.export.layouts.values import CONFIDENT
from toolkit.package.literals import BoxFormat
from toolkit.runtime.detections import Detections
from toolkit.runtime.nms import rule_of
from toolkit.sources.boxes import corners
from toolkit.sources.source import Source, as_detections

_LEAST_MATCHED = 0.9
_FORMS: tuple[BoxFormat, ...] = "xyxy", "yxyx", "cxcywh", "xywh"

log = logging.getLogger(__name__)


def check_cut(alone: SourceOutputs, source: Source) -> None:
    """By the file's own NMS, whatever the flags make of that. The file may give its boxes in any format."""
    assembly, cut = alone.assembly, source.cut
    reading, rule = assembly.reading, rule_of(assembly.reading.head, source.nms_iou, source.is_agnostic)
    assert cut
    if rule is None or (reading.has_nms_inside and reading.rule != rule):
        return log.warning("The cut graph is not held against the file, since it has another NMS.")
    try:
        whole = [
            cut.run_whole(assembly.pipeline.feed(torch.from_numpy(each[None]))[0]) for each in alone.inputs
        ]
    except Exception as error:
        cause = (
            f"has no {cut.operator}" if cut.operator.endswith("TRT") else f"fails on it ({summarise(error)})"
        )
        return log.warning("The cut graph is not held against the file, since ONNX Runtime %s.", cause)
    results = as_results(alone.outputs, alone.specs, reading.head, rule, assembly.canvas)
    try:
        totals = [_agreement(Finished(assembly.canvas, form), whole, results) for form in _FORMS]
    except Misfit:
        return log.warning("The cut graph is not checked, since wtk cannot read the file's own outputs.")
    total = max(totals, key=lambda each: each.paired)
    if total.matched is None:
        log.warning(
            "The cut graph is not held against the file, since that finds nothing in the check images."
        )
    elif total.matched < _LEAST_MATCHED:
        raise CheckFailed(
            f"Cut before its {cut.operator}, the graph disagrees with the file as it came ({total}). The "
            "file likely changes its boxes or labels after that. Export it without NMS."
        )
    else:
        log.info(
            "The cut graph matches %.0f%% of the %d boxes of the file as it came.",
            100 * total.matched,
            total.total,
        )


def _agreement(finished: Finished, whole: Sequence[NamedOutputs], results: Sequence[Result]) -> Agreement:
    total = Agreement()
    for outputs, ours in zip(whole, results, strict=True):
        assert isinstance(ours, Detections)
        (rows,) = finished.rows(outputs, 1)
        rows = rows[rows[:, 4] > 0].unique(dim=0)  # a fixed batch held copies of the image
        theirs = as_detections(rows[:, :4], rows[:, 4], rows[:, 5])
        if ours.rotated is not None:  # the angle was left out of theirs
            ours = Detections(
                corners(torch.from_numpy(ours.rotated[None, :, :4]))[0].numpy(), ours.scores, ours.labels
            )
        if len(theirs):
            # Below its weakest box, the file's own threshold or limit may have acted.
            weakest = float(theirs.scores[-1]) - 1e-3
            total += match_boxes(theirs, ours[ours.scores >= weakest], max(CONFIDENT, weakest))
    return total
