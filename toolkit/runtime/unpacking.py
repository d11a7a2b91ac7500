"""From a batch's final boxes to each image's own: those that its caller wants, in its pixels."""

from collections.abc import Sequence

import numpy as np

from toolkit.images.fitting import Placement, to_images
from toolkit.runtime.detections import Detections, Selection, only_boxes
from toolkit.runtime.limits import Limits
from toolkit.runtime.nms import Final

Rows = np.ndarray | slice


def unpack_boxes(
    final: Final, placements: Sequence[Placement], selections: Sequence[Selection], limits: Limits
) -> tuple[list[Detections], Sequence[Rows]]:
    """New arrays, and the rows they came from. NumPy's cost is by the call, so images share the calls."""
    images, most = len(placements), limits.most_boxes
    counts, (boxes, scores, labels) = final.counts[:images].tolist(), final.arrays[:3]
    limits.check_candidates(max(final.passed[:images].tolist()))
    if not final.is_placed:
        boxes = to_images(boxes[:images, : max(counts)], placements)
    results, kept = [], list[Rows]()
    for at, (count, (_, wanted)) in enumerate(zip(counts, selections, strict=True)):
        rows: Rows = slice(min(count, most or count))
        if wanted is not None:
            rows = np.flatnonzero(np.isin(labels[at, :count], wanted))
            count, rows = len(rows), rows[:most]
        limits.check_boxes(count)
        kept.append(rows)
        results.append(only_boxes(boxes[at, rows].copy(), scores[at, rows].copy(), labels[at, rows].copy()))
    return results, kept
