"""Hold a graph that was cut before its NMS against the file as it came."""

import logging

import torch

from toolkit.accuracy.matching import Agreement, match_boxes
from toolkit.errors import CheckFailed, summarise
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.layouts.finished import Finished
from toolkit.export.layouts.layout import Misfit
from toolkit.export.layouts.values import CONFIDENT
from toolkit.runtime.detections import Detections
from toolkit.sources.source import Cut, as_detections

_LEAST_MATCHED = 0.9

log = logging.getLogger(__name__)


def check_cut(alone: SourceOutputs, cut: Cut) -> None:
    assembly, total = alone.assembly, Agreement()
    finished = Finished(assembly.canvas)
    for image, ours in zip(alone.inputs, alone.results(alone.outputs), strict=True):
        (pixels,) = assembly.pipeline.feed(torch.from_numpy(image[None]))
        try:
            (rows,) = finished.rows(cut.run_whole(pixels), 1)
        except Misfit:
            return log.warning("The cut graph is not checked, since wtk cannot read the file's own outputs.")
        except Exception as error:
            cause = (
                f"has no {cut.operator}"
                if cut.operator.endswith("TRT")
                else f"fails on it ({summarise(error)})"
            )
            return log.warning("The cut graph is not held against the file, since ONNX Runtime %s.", cause)
        rows = rows[rows[:, 4] > 0]
        theirs = as_detections(rows[:, :4], rows[:, 4], rows[:, 5])
        assert isinstance(ours, Detections)
        # Below its weakest box, the file's own threshold or limit may have acted.
        if len(theirs):
            weakest = float(theirs.scores[-1])
            total += match_boxes(theirs, ours[ours.scores >= weakest - 1e-3], max(CONFIDENT, weakest - 1e-3))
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
