"""What the layouts share that give a score for each pair of a box and a class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toolkit.export.layouts.layout import Decoder, Reading, Seen, Shape, Triple
from toolkit.export.layouts.roles import find_roles
from toolkit.export.layouts.values import is_unit_range, share, sum_to_1
from toolkit.package.manifest import Canvas
from toolkit.runtime.nms import MOST_CANDIDATES
from toolkit.sources.boxes import MOST_SORTED, take_boxes
from toolkit.sources.source import Source


@dataclass(frozen=True)
class ClassScores:
    name: str
    scores: Tensor  # [batch, N, columns]
    boxes_name: str
    boxes: Tensor

    @property
    def columns(self) -> int:
        return self.scores.shape[2]

    @property
    def are_logits(self) -> bool:
        return not is_unit_range(self.scores)

    @property
    def are_all_low(self) -> bool:
        """A softmax scores an empty candidate high for the background, and sigmoids low for everything."""
        return self.are_logits and share(self.scores.amax(2) < 0) > 0.9

    def leads(self, column: int) -> bool:
        """Whether it is really ahead in most rows of a softmax, and not just the first of equals."""
        if self.columns == 1 or not (self.are_logits or sum_to_1(self.scores)):
            return False
        top = self.scores.topk(2, dim=2).values
        return share((self.scores[..., column] == top[..., 0]) & (top[..., 0] > top[..., 1])) > 0.5

    @property
    def background(self) -> int | None:
        return None if self.are_all_low else next(filter(self.leads, (0, self.columns - 1)), None)

    @property
    def are_queries(self) -> bool:
        """As a DETR's are: logits beside boxes in 0..1, with no background in front."""
        return self.are_logits and bool(self.boxes.abs().max() <= 2) and self.background != 0


def find_class_scores(seen: Seen) -> ClassScores | None:
    if not ((roles := find_roles(seen.outputs)) and roles.class_scores):
        return None
    scores, boxes = seen.outputs[roles.class_scores].float(), seen.outputs[roles.boxes].float()
    return ClassScores(
        roles.class_scores, scores.unsqueeze(2) if scores.ndim == 2 else scores, roles.boxes, boxes
    )


class ClassScoresDecoder(Decoder):
    """A score for each pair of a box and a class, as DETR and torchvision give them."""

    mask: Tensor | None

    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        super().__init__(reading, canvas)
        head, background = reading.head, reading.arrangement.background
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
        if (head != "boxes") if self.arrangement.logits is None else self.arrangement.logits:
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
