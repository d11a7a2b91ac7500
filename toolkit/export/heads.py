"""Decoders from each family's outputs to `candidates`, or to `boxes`, `scores` and `labels`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from toolkit.package.literals import BoxFormat, Head, split_head
from toolkit.package.manifest import Canvas, Layout
from toolkit.runtime.nms import MOST_CANDIDATES, Rule, rule_of
from toolkit.sources.boxes import (
    MOST_IN_NMS,
    MOST_SORTED,
    Nms,
    as_candidates,
    best_class,
    best_first,
    corners,
    take_boxes,
)
from toolkit.sources.source import Source

Triple = tuple[Tensor, Tensor, Tensor]
Shape = Sequence[int]  # without the batch axis

# YOLOX has none: it gives offsets from its grid's cells, and logarithms of sizes.
_USUAL_FORMATS: dict[Head, BoxFormat] = {
    "yolov5": "cxcywh",
    "yolov8": "cxcywh",
    "detr": "cxcywhn",
    "detr-sigmoid": "cxcywhn",
    "boxes": "xyxy",
    "boxes-obb": "cxcywh",
}


@dataclass(frozen=True)
class Reading:
    """How a model's outputs become detections."""

    head: Head
    reads: tuple[str, ...]  # for DETR, logits and boxes; for `boxes`, the boxes, then scores, then labels
    layout: Layout = field(default_factory=Layout)
    nms_iou: float | None = None
    agnostic: bool = False
    wants_final_boxes: bool = False  # so any NMS goes into the graph

    @property
    def rule(self) -> Rule | None:
        return rule_of(self.head, self.nms_iou, self.agnostic)

    @property
    def gives_candidates(self) -> bool:
        return self.nms_iou is not None and not self.wants_final_boxes

    @property
    def has_nms_inside(self) -> bool:
        return self.nms_iou is not None and self.wants_final_boxes

    @property
    def box_format(self) -> BoxFormat | None:
        return (
            self.layout.box_format
            or _USUAL_FORMATS.get(self.head)
            or _USUAL_FORMATS.get(split_head(self.head)[0])
        )


def grid_cells(height: int, width: int, count: int) -> Tensor | None:
    """`[count, 3]`: each cell's column, row and stride, if YOLO's usual strides give that many cells."""
    for strides in (8, 16, 32), (8, 16, 32, 64):
        shapes = [(-(-height // stride), -(-width // stride), stride) for stride in strides]
        if sum(rows * columns for rows, columns, _ in shapes) == count:
            cells = [
                (x, y, stride)
                for rows, columns, stride in shapes
                for y in range(rows)
                for x in range(columns)
            ]
            return torch.tensor(cells, dtype=torch.float32)
    return None


class Decoder(torch.nn.Module):
    """Subclasses take the outputs apart. This converts the boxes. Final ones it also sorts, with any NMS."""

    extent: Tensor
    count: int  # of the model's candidates
    classes: int | None = None

    def __init__(self, reading: Reading, canvas: Canvas) -> None:
        super().__init__()
        self.reading, self.layout = reading, reading.layout
        extent = torch.tensor([canvas.width, canvas.height] * 2, dtype=torch.float32)
        self.register_buffer("extent", extent, persistent=False)
        self.nms: Nms | None = None

    @property
    def rows(self) -> int:
        """How many of the candidates the graph keeps."""
        if self.reading.gives_candidates:
            return self.count
        return min(self.count, MOST_IN_NMS if self.reading.has_nms_inside else MOST_SORTED)

    def split(self, *outputs: Tensor) -> Triple:
        """Each candidate's four numbers as the model gives them, its score and its label."""
        raise NotImplementedError

    def activated(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.layout.logits else scores

    def to_corners(self, boxes: Tensor) -> Tensor:
        form = self.reading.box_format or "cxcywh"
        if form.startswith("cxcywh"):
            boxes = corners(boxes)
        elif form.startswith("xywh"):
            boxes = torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], dim=2)
        return boxes * self.extent if form.endswith("n") else boxes

    def forward(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        boxes, scores, labels = self.split(*(output.float() for output in outputs))
        # Labels travel as floats, for which every backend has GPU kernels.
        boxes, scores, labels = self.to_corners(boxes), scores.relu(), labels.float()
        if self.reading.gives_candidates:
            return (as_candidates(boxes, scores, labels),)
        boxes, scores, labels = best_first(boxes, scores, labels, self.rows)
        if self.nms:
            boxes, scores, labels = self.nms(boxes, scores, labels)
        return boxes, scores, labels.int()


class Yolo(Decoder):
    """One tensor: the box, then objectness except in YOLOv8, then the class scores."""

    cells: Tensor | None

    def __init__(self, reading: Reading, canvas: Canvas, shape: Shape) -> None:
        super().__init__(reading, canvas)
        self.axis = 1 if (reading.head == "yolov8") != reading.layout.transposed else 2
        self.first_class = 4 if reading.head == "yolov8" else 5
        self.count, self.classes = shape[2 - self.axis], shape[self.axis - 1] - self.first_class
        cells = None if reading.box_format else grid_cells(canvas.height, canvas.width, self.count)
        self.register_buffer("cells", cells, persistent=False)

    def split(self, *outputs: Tensor) -> Triple:
        (table,) = outputs

        def part(start: int | None, stop: int | None) -> Tensor:
            return table[:, start:stop] if self.axis == 1 else table[..., start:stop]

        scores, labels = best_class(part(self.first_class, None), self.axis)
        scores, boxes = self.activated(scores), part(None, 4)
        if self.first_class == 5:
            scores = scores * self.activated(table.select(self.axis, 4))
        return boxes.transpose(1, 2) if self.axis == 1 else boxes, scores, labels

    def to_corners(self, boxes: Tensor) -> Tensor:
        if self.cells is not None:
            centres, sizes = boxes[..., :2] + self.cells[:, :2], boxes[..., 2:].exp()
            boxes = torch.cat([centres, sizes], dim=2) * self.cells[:, 2:]
        return super().to_corners(boxes)


class Boxes(Decoder):
    """One score and one label for each box."""

    def __init__(self, reading: Reading, canvas: Canvas, shape: Shape) -> None:
        super().__init__(reading, canvas)
        self.count = shape[1 if reading.layout.transposed else 0]

    def split(self, *outputs: Tensor) -> Triple:
        table, *rest = outputs
        table = table.transpose(1, 2) if self.layout.transposed else table
        box, *_, score, label = self.layout.columns or range(6)
        columns = [table[..., index] for index in (score, label)[: 2 - len(rest)]]
        scores, labels = *columns, *(each.flatten(1) if each.ndim > 2 else each for each in rest)
        return table[..., box : box + 4], self.activated(scores), labels


class ClassScores(Decoder):
    """A score for each pair of a box and a class, as DETR and torchvision give them."""

    mask: Tensor | None

    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        super().__init__(reading, canvas)
        head, background = reading.head, reading.layout.background
        self.boxes, columns, *_ = *shapes[head == "boxes"], 1
        self.classes = columns - (head == "detr")
        self.multi_label = head == "detr-sigmoid" or (head == "boxes" and source.multi_label)
        self.count = self.boxes * self.classes if self.multi_label else self.boxes
        if head == "detr-sigmoid":
            self.count = min(source.max_detections or self.boxes, self.count)
        mask = None if background is None else (torch.arange(columns) != background).float()
        self.register_buffer("mask", mask, persistent=False)

    @property
    def rows(self) -> int:
        """A large model's pairs run to millions."""
        is_whole = self.reading.head == "boxes" and self.count <= MOST_CANDIDATES
        return min(super().rows, MOST_SORTED) if self.multi_label and not is_whole else super().rows

    def split(self, *outputs: Tensor) -> Triple:
        head = self.reading.head
        boxes, scores = outputs if head == "boxes" else outputs[::-1]
        scores = scores.unsqueeze(2) if scores.ndim == 2 else scores
        if (head != "boxes") if self.layout.logits is None else self.layout.logits:
            scores = scores.softmax(dim=2) if head == "detr" or self.mask is not None else scores.sigmoid()
        if head == "detr":
            scores = scores[..., :-1]
        elif self.mask is not None:
            scores = scores * self.mask
        boxes = boxes[:, :, 0] if boxes.ndim == 4 else boxes
        if not self.multi_label:
            return boxes, *scores.max(dim=2)
        is_whole = self.rows == self.boxes * (self.classes or 1)
        return _all_pairs(boxes, scores) if is_whole else self._best_pairs(boxes, scores)

    def _best_pairs(self, boxes: Tensor, scores: Tensor) -> Triple:
        classes = self.classes or 1
        if self.boxes > self.rows:
            # No other box can be in one of the best pairs, and this sorts far fewer numbers.
            order = scores.amax(2).topk(self.rows, dim=1)[1]
            boxes, scores = (
                take_boxes(boxes, order),
                scores.gather(1, order.unsqueeze(2).expand(-1, -1, classes)),
            )
        scores, pairs = scores.flatten(1).topk(self.rows, dim=1)
        row = ((pairs.float() + 0.5) / classes).floor()
        return take_boxes(boxes, row.long()), scores, pairs.float() - row * classes


def _all_pairs(boxes: Tensor, scores: Tensor) -> Triple:
    classes = int(scores.shape[2])
    labels = torch.zeros_like(scores) + torch.arange(classes, device=scores.device)
    return boxes.unsqueeze(2).expand(-1, -1, classes, -1).flatten(1, 2), scores.flatten(1), labels.flatten(1)


def has_class_scores(head: Head, shapes: Sequence[Shape]) -> bool:
    return head.startswith("detr") or (len(shapes) == 2 and shapes[0][-1] == 4)
