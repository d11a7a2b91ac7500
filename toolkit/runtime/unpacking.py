"""From a batch's final boxes to each image's own: those that its caller wants, in its pixels."""

from collections.abc import Sequence

import numpy as np

from toolkit.images.fitting import Placement, to_images
from toolkit.runtime.detections import Detections, Selection, only_boxes
from toolkit.runtime.limits import Limits
from toolkit.runtime.nms import Final

RowIndex = np.ndarray | slice


def unpack_boxes(
    final: Final, placements: Sequence[Placement], selections: Sequence[Selection], limits: Limits
) -> tuple[list[Detections], Sequence[RowIndex]]:
    """New arrays, and the rows they came from. NumPy's cost is by the call, so images share the calls."""
    images, most = len(placements), limits.most_boxes
    counts, (boxes, scores, labels) = final.counts[:images].tolist(), final.arrays[:3]
    limits.check_candidates(max(final.passed[:images].tolist()))
    if not final.is_placed:
        boxes = to_images(boxes[:images, : max(counts)], placements)
    results, kept = [], list[RowIndex]()
    for at, (count, (_, wanted)) in enumerate(zip(counts, selections, strict=True)):
        rows: RowIndex = slice(min(count, most or count))
        if wanted is not None:
            rows = np.flatnonzero(np.isin(labels[at, :count], wanted))
            count, rows = len(rows), rows[:most]
        limits.check_boxes(count)
        kept.append(rows)
        results.append(only_boxes(_copy(boxes[at, rows]), _copy(scores[at, rows]), _copy(labels[at, rows])))
    return results, kept


def _copy(array: np.ndarray) -> np.ndarray:
    """NumPy gives up the GIL to copy over 500 numbers. Under load, getting it back takes far longer."""
    if array.size <= 500 or not array.flags.c_contiguous:
        return array.copy()
    return np.ndarray(array.shape, array.dtype, bytearray(array.data))
