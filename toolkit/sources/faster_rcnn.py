"""torchvision's Faster R-CNN with a fixed number of proposals an image; spare ones score zero."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.errors import BadInput
from toolkit.sources.boxes import overlapping, suppress, take_boxes
from toolkit.sources.torchvision_common import Anchored

# No host can finish this NMS, so it gets more steps. A chain that outlasts them leaves extra proposals.
_STEPS = 32


def _large_enough(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= side) & (boxes[..., 3] - boxes[..., 1] >= side)


class FasterRcnn(Anchored):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if getattr(model.roi_heads.box_roi_pool, "sampling_ratio", 0) < 1:
            raise BadInput(
                "This Faster R-CNN samples each region at a number of points that depends on its size, "
                "which has no fixed shape. Give its MultiScaleRoIAlign a sampling_ratio of 2."
            )

    def forward(self, pixels: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        heads, padded = self.model.roi_heads, self.pad(pixels)
        features = self.model.backbone(padded)
        features = {"0": features} if isinstance(features, Tensor) else features
        proposals, used = self._propose(list(features.values()), padded, pixels, mask)
        pooled = _pool(heads.box_roi_pool, features, proposals, int(pixels.shape[2]))
        logits, deltas = heads.box_predictor(heads.box_head(pooled))

        # Class 0 is the background, and every other class has its own box for each proposal.
        count, classes = int(proposals.shape[1]), int(logits.shape[1])
        scores = logits.float().reshape(-1, count, classes).softmax(2)[..., 1:] * used.unsqueeze(2)
        deltas = deltas.float().reshape(-1, count, classes, 4)[:, :, 1:]
        boxes = self.clip(self.decode(heads.box_coder, deltas, proposals.unsqueeze(2)), pixels, mask)
        scores = scores * ((scores > heads.score_thresh) & _large_enough(boxes, 1e-2))
        labels = torch.zeros_like(scores) + torch.arange(1, classes, device=scores.device)
        return {"boxes": boxes.flatten(1, 2), "scores": scores.flatten(1), "labels": labels.flatten(1)}

    def _propose(
        self, features: list[Tensor], padded: Tensor, pixels: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rpn = self.model.rpn
        anchors, counts = self.anchors(rpn.anchor_generator, padded, features)
        kept_boxes, kept_scores = [], []
        for logits, deltas, level, count in zip(
            *rpn.head(features), anchors.split(counts, 1), counts, strict=True
        ):
            best = min(rpn.pre_nms_top_n(), count)
            logits, order = logits.float().permute(0, 2, 3, 1).reshape(-1, count).topk(best, dim=1)
            boxes = self.decode(
                rpn.box_coder, deltas.float().permute(0, 2, 3, 1).reshape(-1, count, 4), level
            )
            boxes, scores = self.clip(take_boxes(boxes, order), pixels, mask), logits.sigmoid()
            scores = scores * ((scores >= rpn.score_thresh) & _large_enough(boxes, rpn.min_size))
            rank = torch.arange(best, 0, -1, device=boxes.device, dtype=torch.float32)
            kept_boxes.append(boxes)
            kept_scores.append(scores * suppress(overlapping(boxes, rpn.nms_thresh), scores, rank, _STEPS)[1])
        scores = torch.cat(kept_scores, 1)
        scores, order = scores.topk(min(rpn.post_nms_top_n(), int(scores.shape[1])), dim=1)
        return take_boxes(torch.cat(kept_boxes, 1), order), (scores > 0).float()


def _pool(pooler: Any, features: dict[str, Tensor], boxes: Tensor, image_height: int) -> Tensor:
    """Multi-scale RoIAlign as one grid_sample of the stacked levels: not every TensorRT has RoiAlign."""
    levels = [feature for name, feature in features.items() if name in pooler.featmap_names]
    shapes = [(int(level.shape[2]), int(level.shape[3])) for level in levels]
    strides = [round(math.log2(image_height / height)) for height, _ in shapes]  # as powers of two
    widest, tallest = max(width for _, width in shapes), sum(height for height, _ in shapes)
    atlas = torch.cat(
        [functional.pad(level, (0, widest - w)) for level, (_, w) in zip(levels, shapes, strict=True)], 2
    )

    x1, y1, x2, y2 = boxes.split(1, dim=2)
    side = ((x2 - x1) * (y2 - y1)).clamp(min=1e-6).sqrt()
    wanted = (pooler.canonical_level + (side / pooler.canonical_scale).log() / math.log(2) + 1e-6).floor()
    index = wanted.clamp(strides[0], strides[-1]) - strides[0]

    def of_level(values: list[float]) -> Any:
        return sum(((index - place).abs() < 0.5).float() * value for place, value in enumerate(values))

    scale, ratio = of_level([2.0**-stride for stride in strides]), pooler.sampling_ratio

    def points(low: Tensor, high: Tensor, bins: int, axis: int) -> Tensor:
        steps = (torch.arange(bins * ratio, device=boxes.device, dtype=torch.float32) + 0.5) / (bins * ratio)
        spread = low * scale + ((high - low) * scale).clamp(min=1) * steps
        return torch.minimum(spread, of_level([shape[axis] - 1 for shape in shapes]))

    rows, columns = pooler.output_size
    tops = of_level([sum(height for height, _ in shapes[:place]) for place in range(len(shapes))])
    x = points(x1, x2, columns, 1).unsqueeze(2) * (2 / max(widest - 1, 1)) - 1
    y = (points(y1, y2, rows, 0) + tops).unsqueeze(3) * (2 / max(tallest - 1, 1)) - 1
    grid = torch.stack([x + y * 0, y + x * 0], dim=4).flatten(1, 2)
    sampled = functional.grid_sample(atlas.float(), grid, align_corners=True).to(atlas.dtype)
    channels, count = int(atlas.shape[1]), int(boxes.shape[1])
    pooled = functional.avg_pool2d(sampled, ratio).reshape(-1, channels, count, rows * columns)
    return pooled.transpose(1, 2).reshape(-1, channels, rows, columns)
