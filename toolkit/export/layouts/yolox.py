"""YOLOX: as YOLOv5, with offsets from grid cells and logarithms of sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from toolkit.export.layouts.layout import Layout, Match, Reading, Seen, Shape, UsualInput
from toolkit.export.layouts.values import grid_cells, is_unit_range
from toolkit.export.layouts.yolov5 import EXPECTS, ObjectnessDecoder, table_with_objectness
from toolkit.package.manifest import Arrangement, Canvas
from toolkit.sources.source import Source


class _Decoder(ObjectnessDecoder):
    cells: Tensor | None

    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        super().__init__(reading, canvas, shapes, source)
        cells = None if reading.box_format else grid_cells(canvas.height, canvas.width, self.count)
        self.register_buffer("cells", cells, persistent=False)

    def to_corners(self, boxes: Tensor) -> Tensor:
        if self.cells is not None:
            centres, sizes = boxes[..., :2] + self.cells[:, :2], boxes[..., 2:].exp()
            boxes = torch.cat([centres, sizes], dim=2) * self.cells[:, 2:]
        return super().to_corners(boxes)


def _match(seen: Seen) -> Match | None:
    if (table := table_with_objectness(seen, allows_offsets=True)) is None:
        return None
    arrangement = Arrangement(
        transposed=table.lies_across,
        logits=table.has_logits or None,
        box_format=None if table.may_have_offsets else "cxcywh",  # it was exported decoded
    )
    is_other = table.lies_across or table.has_final_boxes or table.width == 4 + len(seen.source.labels)
    are_scores = table.has_logits or is_unit_range(table.rows[..., 4:])
    return Match((table.name,), arrangement, table.has_offsets and are_scores and not is_other)


_FEED = UsualInput(centred=False, bgr=True, std=(1 / 255, 1 / 255, 1 / 255))
LAYOUTS = [Layout("yolox", EXPECTS, _match, _Decoder, encoding="offsets from grid cells", feed=_FEED)]
