"""Box handling and NMS in plain operators with fixed shapes, which every backend builds and captures."""

import torch
from torch import Tensor

MOST_IN_NMS = 1024  # candidates, where NMS is inside the graph
MOST_SORTED = 3840  # TensorRT's TopK gives no more
STEPS = 8  # even, so that the last step errs on the side of keeping a box


def best_first(boxes: Tensor, scores: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    scores, order = scores.topk(count, dim=1)
    return take_boxes(boxes, order), scores, labels.gather(1, order)


def best_class(scores: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """As `scores.max(axis)`, with float labels. TensorRT fuses these, and runs ArgMax as a slow TopK."""
    last, best = int(scores.shape[axis]) - 1, scores.amax(axis, keepdim=True)
    falling = torch.arange(last, -1, -1, dtype=torch.float32, device=scores.device)
    is_best = (scores >= best).float() * (falling.unsqueeze(1) if axis == 1 else falling)
    return best.squeeze(axis), last - is_best.amax(axis)


def as_candidates(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([boxes, scores.unsqueeze(2), labels.unsqueeze(2)], dim=2)


def corners(centred: Tensor) -> Tensor:
    centre, half = centred[..., :2], centred[..., 2:4] * 0.5
    return torch.cat([centre - half, centre + half], dim=2)


def image_limits(mask: Tensor) -> Tensor:
    """`[batch, 1, 4]`: the width and the height of each image on its canvas, twice."""
    width, height = mask[:, :1].sum(2, keepdim=True), mask[:, :, :1].sum(1, keepdim=True)
    return torch.cat([width, height] * 2, dim=2)


def are_labels(values: Tensor) -> bool:
    """Labels are whole numbers; scores hardly ever are."""
    return bool((values == values.round()).all())


def take_boxes(boxes: Tensor, order: Tensor) -> Tensor:
    return boxes.gather(1, order.unsqueeze(2).expand(-1, -1, 4))


def overlapping(boxes: Tensor, iou: float) -> Tensor:
    """`[batch, N, N]`: which pairs of boxes have an IoU over `iou`."""
    x1, y1, x2, y2 = boxes.split(1, dim=2)
    width = torch.minimum(x2, x2.transpose(1, 2)) - torch.maximum(x1, x1.transpose(1, 2))
    height = torch.minimum(y2, y2.transpose(1, 2)) - torch.maximum(y1, y1.transpose(1, 2))
    shared = width.relu() * height.relu()
    area = (x2 - x1) * (y2 - y1)
    return shared / (area + area.transpose(1, 2) - shared).clamp(min=1e-30) > iou


def suppress(clashes: Tensor, scores: Tensor, rank: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The last two steps towards greedy NMS, as 0 or 1 for each box. A higher `rank` is a better box."""
    # Whether a sum of ones is 0 is exact in FP16, and TensorRT-RTX has no FP32 product on Turing.
    beats = (clashes & (rank.unsqueeze(1) > rank)).half()
    used = (scores > 0).float().unsqueeze(1)
    before = keep = used
    for _ in range(steps):
        before, keep = keep, used * ((keep.half() @ beats).float() < 0.5).float()
    return before.squeeze(1), keep.squeeze(1)


class Nms(torch.nn.Module):
    """Takes `count` boxes, best first, with float labels. Returns the kept ones first and zeros after.

    Greedy NMS is the fixed point of "keep a box unless a better kept box overlaps it". Steps towards it
    keep too few and too many by turns, and a long chain of overlaps outlasts any fixed number of them.
    Then the output has every box that greedy NMS keeps and some more, and its last label is -1 - n,
    where the first n boxes are final. That entry is free, since a chain loses at least its second box.
    """

    rank: Tensor
    last: Tensor

    def __init__(self, count: int, iou: float, is_agnostic: bool) -> None:
        super().__init__()
        self.count, self.iou, self.is_agnostic = count, iou, is_agnostic
        self.register_buffer("rank", torch.arange(count, 0, -1, dtype=torch.float32), persistent=False)
        self.register_buffer("last", (self.rank == 1).float(), persistent=False)

    def forward(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.with_order(boxes, scores, labels)[:3]

    def clashes(self, overlaps: Tensor, labels: Tensor) -> Tensor:
        return overlaps if self.is_agnostic else overlaps & (labels.unsqueeze(2) == labels.unsqueeze(1))

    def with_order(
        self, boxes: Tensor, scores: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """And the index that each came from, so that any other column can follow."""
        fewer, keep = suppress(self.clashes(overlapping(boxes, self.iou), labels), scores, self.rank, STEPS)

        # By rank, not score: backends order equal scores differently.
        kept_rank, order = (keep * self.rank).topk(self.count, dim=1)
        kept = (kept_rank > 0).float()
        open_rank = ((keep - fewer) * self.rank).amax(1, keepdim=True)
        settled = (kept_rank > open_rank).float().sum(1, keepdim=True)
        marker = (open_rank > 0).float() * (settled + 1) * self.last
        boxes = torch.where(kept_rank.unsqueeze(2) > 0, take_boxes(boxes, order), 0.0)
        return boxes, scores.gather(1, order) * kept, labels.gather(1, order) * kept - marker, order
