"""Decoders from each family's outputs to `boxes`, `scores` and `labels`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from toolkit.errors import BadInput
from toolkit.package.literals import Head
from toolkit.package.manifest import Canvas
from toolkit.sources.boxes import CANDIDATES, Nms, best_first, corners, take_boxes
from toolkit.sources.source import Source

DEFAULT_IOU = 0.45

Triple = tuple[Tensor, Tensor, Tensor]
Outputs = Mapping[str, Tensor]


class Decoder(torch.nn.Module):
    """Takes the outputs named in `reads`. Subclasses decode; this sorts and, if asked, suppresses."""

    def __init__(self, reads: list[str], count: int, classes: int | None, iou: float | None) -> None:
        super().__init__()
        self.reads, self.classes, self.nms_iou = reads, classes, iou
        self.count = min(count, CANDIDATES)
        self.nms = None if iou is None else Nms(self.count, iou)

    def decode(self, *outputs: Tensor) -> Triple:
        raise NotImplementedError

    def forward(self, *outputs: Tensor) -> Triple:
        boxes, scores, labels = self.decode(*(output.float() for output in outputs))
        # Labels travel as floats, for which every backend has GPU kernels.
        boxes, scores, labels = best_first(boxes, scores.relu(), labels.float(), self.count)
        if self.nms:
            boxes, scores, labels = self.nms(boxes, scores, labels)
        return boxes, scores, labels.int()


class Yolov5(Decoder):
    def decode(self, *outputs: Tensor) -> Triple:
        (rows,) = outputs
        scores, labels = rows[..., 5:].max(dim=2)
        return corners(rows[..., :4]), scores * rows[..., 4], labels


class Yolov8(Decoder):
    def decode(self, *outputs: Tensor) -> Triple:
        (columns,) = outputs
        scores, labels = columns[:, 4:].max(dim=1)
        return corners(columns[:, :4].transpose(1, 2)), scores, labels


def _best_pairs(boxes: Tensor, scores: Tensor, shape: torch.Size) -> Triple:
    """The best pairs of a box and a class, from `scores` of `shape` `[batch, N, classes]`."""
    _, rows, classes = shape
    if rows > CANDIDATES:
        # No other box can be in one of the best pairs, and this sorts far fewer numbers.
        order = scores.amax(2).topk(CANDIDATES, dim=1)[1]
        boxes, scores = take_boxes(boxes, order), scores.gather(1, order.unsqueeze(2).expand(-1, -1, classes))
    scores, pairs = scores.flatten(1).topk(min(rows * classes, CANDIDATES), dim=1)
    row = ((pairs.float() + 0.5) / classes).floor()
    return take_boxes(boxes, row.long()), scores, pairs.float() - row * classes


class Detr(Decoder):
    extent: Tensor

    def __init__(
        self, reads: list[str], logits: torch.Size, canvas: Canvas, sigmoid: bool, limit: int | None
    ) -> None:
        _, queries, columns = logits
        count = min(limit or queries, queries * columns) if sigmoid else queries
        super().__init__(reads, count, columns if sigmoid else columns - 1, None)
        self.sigmoid, self.logits = sigmoid, logits
        extent = torch.tensor([canvas.width, canvas.height] * 2, dtype=torch.float32)
        self.register_buffer("extent", extent, persistent=False)

    def decode(self, *outputs: Tensor) -> Triple:
        logits, centred = outputs
        boxes = corners(centred) * self.extent
        if self.sigmoid:
            return _best_pairs(boxes, logits.sigmoid(), self.logits)
        scores, labels = logits.softmax(dim=2)[..., :-1].max(dim=2)
        return boxes, scores, labels


class Boxes(Decoder):
    def decode(self, *outputs: Tensor) -> Triple:
        if len(outputs) == 1:
            return outputs[0][..., :4], outputs[0][..., 4], outputs[0][..., 5]
        return outputs[0], outputs[1], outputs[2]


class ClassScores(Decoder):
    def __init__(self, reads: list[str], scores: torch.Size, iou: float, multi_label: bool) -> None:
        super().__init__(reads, scores[1] * (scores[2] if multi_label else 1), scores[2], iou)
        self.scores, self.multi_label = scores, multi_label

    def decode(self, *outputs: Tensor) -> Triple:
        boxes, scores = outputs
        if self.multi_label:
            return _best_pairs(boxes, scores, self.scores)
        scores, labels = scores.max(dim=2)
        return boxes, scores, labels


_EXPECTS = {
    "yolov5": "[batch, N, 5 + classes]",
    "yolov8": "[batch, 4 + classes, N]",
    "detr": "logits [batch, N, classes + 1] and boxes [batch, N, 4]",
    "detr-sigmoid": "logits [batch, N, classes] and boxes [batch, N, 4]",
    "boxes": "[batch, N, 6]; or boxes [batch, N, 4] with scores and labels [batch, N], "
    "or with scores [batch, N, classes]",
}


def make_decoder(head: Head, outputs: Outputs, canvas: Canvas, iou: float | None, source: Source) -> Decoder:
    iou = next(value for value in (iou, source.nms_iou, DEFAULT_IOU) if value is not None)
    name, first = next(iter(outputs.items()))
    _, rows, columns = first.shape if first.ndim == 3 else (0, 0, 0)
    if head == "yolov5" and columns > 5:
        return Yolov5([name], rows, columns - 5, iou)
    if head == "yolov8" and rows > 4:
        return Yolov8([name], columns, rows - 4, iou)
    if head in ("detr", "detr-sigmoid") and (reads := named(outputs, "logits", "boxes") or list(outputs)[:2]):
        logits, boxes = outputs[reads[0]], outputs[reads[-1]]
        has_classes = logits.ndim == 3 and logits.shape[2] > (head == "detr")
        if len(reads) == 2 and has_classes and boxes.shape == (*logits.shape[:2], 4):
            return Detr(reads, logits.shape, canvas, head == "detr-sigmoid", source.max_detections)
    if head == "boxes" and (decoder := _boxes_decoder(outputs, iou, source)):
        return decoder
    raise BadInput(
        f"--head {head} expects {_EXPECTS[head]}, and the model gives {describe_outputs(outputs)}. "
        "Choose another --head, or --head raw to keep the outputs as they are."
    )


def _boxes_decoder(outputs: Outputs, iou: float, source: Source) -> Decoder | None:
    reads = named(outputs, "boxes", "scores", "labels") or named(outputs, "boxes", "scores") or list(outputs)
    first, *rest = (tuple(outputs[name].shape[1:]) for name in reads)
    if len(first) != 2:
        return None
    count, width = first
    if width == 6:
        return Boxes(reads[:1], count, None, None)
    if width == 4 and rest[:2] == [(count,), (count,)]:
        # Some models put labels before scores, and an integer type says which is which.
        reads[1:3] = sorted(reads[1:3], key=lambda name: not outputs[name].is_floating_point())
        return Boxes(reads[:3], count, None, None if source.nms_iou is None else iou)
    if width == 4 and len(rest) == 1 and len(rest[0]) == 2 and rest[0][0] == count:
        return ClassScores(reads, outputs[reads[1]].shape, iou, source.multi_label)
    return None


def named(outputs: Outputs, *endings: str) -> list[str]:
    found = [next((name for name in outputs if name.endswith(ending)), "") for ending in endings]
    return found if all(found) else []


def describe_outputs(outputs: Outputs) -> str:
    shapes = (", ".join(["batch", *map(str, tensor.shape[1:])]) for tensor in outputs.values())
    return ", ".join(f"{name} [{shape}]" for name, shape in list(zip(outputs, shapes, strict=True))[:6])
