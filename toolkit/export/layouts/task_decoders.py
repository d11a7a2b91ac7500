"""Decoders for tables whose rows go on after the box and its class: with a mask, keypoints or an angle."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from toolkit.export.layouts.layout import Decoder, Reading, Shape, Triple
from toolkit.package.literals import split_head
from toolkit.package.manifest import Canvas
from toolkit.sources.boxes import as_candidates, best_class, suppress, take_boxes
from toolkit.sources.source import Source

_TINY = 1e-7


class TaskDecoder(Decoder):
    """For final boxes, the further columns are gathered once, in the order that sorting and NMS leave."""

    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        super().__init__(reading, canvas)
        shape = shapes[0]
        self.is_dense = split_head(reading.head)[0] == "yolov8"  # class scores, and not a score and a label
        self.axis = 1 if self.is_dense != reading.arrangement.transposed else 2
        self.count, self.width = shape[2 - self.axis], math.prod(reading.arrangement.further)
        self.first_further = shape[self.axis - 1] - self.width
        self.classes = self.first_further - 4 if self.is_dense else None

    def part(self, table: Tensor, start: int, stop: int | None) -> Tensor:
        return table[:, start:stop] if self.axis == 1 else table[..., start:stop]

    def split(self, *outputs: Tensor) -> Triple:
        table = outputs[0]
        if self.is_dense:
            scores, labels = best_class(self.part(table, 4, self.first_further), self.axis)
        else:
            scores, labels = table.select(self.axis, 4), table.select(self.axis, 5)
        boxes = self.part(table, 0, 4)
        return boxes.transpose(1, 2) if self.axis == 1 else boxes, scores, labels

    def best(self, table: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The candidates' corners, scores and labels; and their rows, if they have been sorted."""
        boxes, scores, labels = self.split(table)
        if self.reading.gives_candidates:
            return self.to_corners(boxes), scores.relu(), labels.float(), None
        scores, order = scores.relu().topk(self.rows, dim=1)
        return self.to_corners(take_boxes(boxes, order)), scores, labels.float().gather(1, order), order

    def further(self, table: Tensor, order: Tensor | None) -> Tensor:
        """`[batch, n, width]`"""
        columns = self.part(table, self.first_further, None)
        if order is None:
            return columns.transpose(1, 2) if self.axis == 1 else columns
        if self.axis == 1:
            return columns.gather(2, order.unsqueeze(1).expand(-1, self.width, -1)).transpose(1, 2)
        return columns.gather(1, order.unsqueeze(2).expand(-1, -1, self.width))

    def kept(self, table: Tensor) -> tuple[Tensor, ...]:
        boxes, scores, labels, order = self.best(table)
        if self.nms and order is not None:
            boxes, scores, labels, again = self.nms.with_order(boxes, scores, labels)
            order = order.gather(1, again)
        return *self.box_outputs(boxes, scores, labels), self.further(table, order)

    def box_outputs(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if self.reading.gives_candidates:
            return (as_candidates(boxes, scores, labels),)
        return boxes, scores, labels.int()


class Segments(TaskDecoder):
    """The runtime makes the masks, and only those of the boxes that its caller keeps."""

    def forward(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        table, prototypes = outputs
        return *self.kept(table.float()), prototypes.float()


class Poses(TaskDecoder):
    def forward(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        *found, values = self.kept(outputs[0].float())
        points = values.reshape(-1, self.rows, *self.arrangement.further)
        sure = points[..., 2:] if self.arrangement.further[1] == 3 else points[..., :1] * 0 + 1
        if self.reading.box_format and self.reading.box_format.endswith("n"):
            return *found, torch.cat([points[..., :2] * self.extent[:2], sure], dim=3)
        return *found, points if self.arrangement.further[1] == 3 else torch.cat([points, sure], dim=3)


class RotatedBoxes(TaskDecoder):
    """Its NMS is Ultralytics': a box goes if any better one overlaps it, kept or not. That takes one step."""

    def forward(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        table = outputs[0].float()
        boxes, scores, labels, order = self.best(table)
        low, high = boxes.split(2, dim=2)
        rotated = torch.cat([(low + high) * 0.5, high - low, self.further(table, order)], dim=2)
        if self.nms:
            clashes = self.nms.clashes(gaussians_overlap(rotated, self.nms.iou), labels)
            keep = suppress(clashes, scores, self.nms.rank, 1)[1]
            kept_rank, order = (keep * self.nms.rank).topk(self.nms.count, dim=1)
            kept = (kept_rank > 0).float()
            rotated = rotated.gather(1, order.unsqueeze(2).expand(-1, -1, 5)) * kept.unsqueeze(2)
            scores, labels = scores.gather(1, order) * kept, labels.gather(1, order) * kept
        centre, width, height, angle = rotated.split([2, 1, 1, 1], dim=2)
        cos, sin = angle.cos().abs(), angle.sin().abs()
        reach = torch.cat([width * cos + height * sin, width * sin + height * cos], dim=2) * 0.5
        return *self.box_outputs(torch.cat([centre - reach, centre + reach], dim=2), scores, labels), rotated


def gaussians_overlap(rotated: Tensor, iou: float) -> Tensor:
    """`[batch, N, N]`: which pairs have a ProbIoU over `iou`.

    ProbIoU takes each box for a Gaussian with its variances, and is 1 - sqrt(1 - exp(-B)) for their
    Bhattacharyya distance B. The threshold is turned into one on B, which saves most of that for each pair.
    """
    x, y, width, height, angle = rotated.split(1, dim=2)
    along, across, cos, sin = width * width / 12, height * height / 12, angle.cos(), angle.sin()
    each = along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos
    xx, yy, xy = (part + part.transpose(1, 2) for part in (*each, (along - across) * cos * sin))
    dx, dy, area = x - x.transpose(1, 2), y - y.transpose(1, 2), (width * height).abs() / 6
    determinant = (xx * yy - xy * xy).relu() + _TINY
    apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / determinant
    unlike = (determinant / (area * area.transpose(1, 2) + _TINY)).log()
    limit = -math.log(max(1 - (1 - iou) ** 2, _TINY)) if iou < 1 else -1
    return 0.25 * apart + 0.5 * unlike < limit
