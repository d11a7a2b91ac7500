"""NanoDet-Plus: one table for all strides, with class scores and then NanoDet's distributions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from toolkit.export.layouts.layout import Layout, Match, Reading, Seen, Shape, Triple, UsualInput
from toolkit.export.layouts.nanodet import ENCODING, IOU, DistanceDecoder
from toolkit.export.layouts.roles import tables
from toolkit.export.layouts.values import grid_cells, is_unit_range
from toolkit.package.manifest import Canvas
from toolkit.sources.source import IMAGENET_MEAN, IMAGENET_STD, Source

_BINS = 8


class _Decoder(DistanceDecoder):
    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        count, width = shapes[0]
        cells = grid_cells(*canvas.size, count)
        assert cells is not None
        super().__init__(reading, canvas, cells, width - 4 * _BINS, _BINS, origin=0)

    def split(self, *outputs: Tensor) -> Triple:
        return self.decoded(*torch.split(outputs[0], [self.classes or 0, 4 * _BINS], dim=2))


def _match(seen: Seen) -> Match | None:
    if len(names := tables(seen.outputs)) != 1:
        return None
    table = seen.outputs[names[0]]
    if table.shape[2] <= 4 * _BINS or grid_cells(*seen.size, table.shape[1]) is None:
        return None
    if not is_unit_range(table[..., : -4 * _BINS]):
        return None
    return Match((names[0],), has_signature=not is_unit_range(table[..., -4 * _BINS :]))


_FEED = UsualInput("stretch", bgr=True, mean=IMAGENET_MEAN, std=IMAGENET_STD, filter="opencv-linear")
_EXPECTS = f"[batch, cells, classes + {4 * _BINS}], with scores from 0 to 1"
LAYOUTS = [Layout("nanodet-plus", _EXPECTS, _match, _Decoder, encoding=ENCODING, feed=_FEED, iou=IOU)]
