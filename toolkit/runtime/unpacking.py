"""From a graph's fixed-size outputs to the boxes that are kept, and the rows that those came from."""

from collections.abc import Sequence

import numpy as np

from toolkit.images.fitting import Placement, to_images
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections, Selection, only_boxes

Rows = np.ndarray | slice


def kept_rows(padded: Detections, threshold: float, nms_iou: float | None) -> np.ndarray:
    """Those of the boxes that score at least `threshold`."""
    count = int(np.count_nonzero(padded.scores >= threshold if threshold > 0 else padded.scores > 0))
    # A last label of -1-n means that NMS did not converge: the first n boxes are final.
    if nms_iou is not None and padded.labels[-1] < 0 and count > (final := -int(padded.labels[-1]) - 1):
        return _finish_nms(padded.take(slice(count)), final, nms_iou)
    return np.arange(count)


def unpack_boxes(
    outputs: Sequence[np.ndarray], placements: Sequence[Placement], selection: Selection, manifest: Manifest
) -> tuple[list[Detections], Sequence[Rows]]:
    """New arrays, in each image's pixels. NumPy's cost is by the call, so the images share the calls."""
    count, limit = len(placements), manifest.max_detections
    boxes, scores, labels = outputs[:3]
    threshold, wanted = selection
    if wanted is not None or (manifest.nms_iou is not None and min(labels[:count, -1].tolist()) < 0):
        results, kept = [], []
        for slot, placement in enumerate(placements):
            padded = only_boxes(boxes[slot], scores[slot], labels[slot])
            rows = kept_rows(padded, threshold, manifest.nms_iou)
            kept.append(
                rows := (rows if wanted is None else rows[np.isin(padded.labels[rows], wanted)])[:limit]
            )
            found = padded.take(rows)
            results.append(only_boxes(placement.to_image(found.boxes), found.scores, found.labels))
        return results, kept
    scores = scores[:count]
    counts = np.add.reduce(scores >= threshold if threshold > 0 else scores > 0, 1, np.int32).tolist()
    if limit is not None:
        counts = [min(each, limit) for each in counts]
    boxes = to_images(boxes[:count, : max(counts)], placements)
    return [
        only_boxes(boxes[row, :n].copy(), scores[row, :n].copy(), labels[row, :n].copy())
        for row, n in enumerate(counts)
    ], list(map(slice, counts))


def _finish_nms(found: Detections, final: int, iou: float) -> np.ndarray:
    # The graph keeps every box that greedy NMS keeps, in order, so greedy NMS on them is exact.
    # Few pairs touch at all, and comparisons find those far sooner than the IoU of every pair would.
    (x1, y1, x2, y2), labels = np.ascontiguousarray(found.boxes.T), found.labels
    touch = labels[final:, None] == labels
    for low, high in (x1, x2), (y1, y2):
        touch &= low[final:, None] < high
        touch &= high[final:, None] > low
    worse, better = np.divmod(np.flatnonzero(touch), len(found))
    worse, better = worse[is_pair := worse + final > better] + final, better[is_pair]
    width, height = (
        np.minimum(high[worse], high[better]) - np.maximum(low[worse], low[better])
        for low, high in ((x1, x2), (y1, y2))
    )
    shared, area = width * height, (x2 - x1) * (y2 - y1)
    with np.errstate(all="ignore"):
        clash = shared / (area[worse] + area[better] - shared) > np.float32(iou)
    keep = [True] * len(found)
    for loser, winner in zip(worse[clash].tolist(), better[clash].tolist(), strict=True):
        if keep[winner]:
            keep[loser] = False
    return np.flatnonzero(keep)
