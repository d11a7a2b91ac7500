"""What the adapters of torchvision's detectors share: padding, anchors, decoding and clipping."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor

from toolkit.package.literals import Size
from toolkit.sources.boxes import image_limits


class Anchored(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._anchors: dict[tuple, tuple[Tensor, list[int]]] = {}

    def original(self, image: Tensor, size: Size) -> dict[str, Tensor]:
        """torchvision's own result for one image that is scaled already, padded as a canvas of `size` is."""

        def batch(images: list[Tensor], size_divisible: int) -> Tensor:
            margins = 0, size[1] - image.shape[2], 0, size[0] - image.shape[1]
            return self.pad(torch.nn.functional.pad(images[0][None], margins))

        with mock.patch.multiple(self.model.transform, resize=lambda *given: given, batch_images=batch):
            return self.model([image])[0]

    def pad(self, pixels: Tensor) -> Tensor:
        height, width = (-int(side) % self.model.transform.size_divisible for side in pixels.shape[2:])
        return torch.nn.functional.pad(pixels, (0, width, 0, height)) if height or width else pixels

    def anchors(self, generator: Any, padded: Tensor, features: list[Tensor]) -> tuple[Tensor, list[int]]:
        """All anchors `[1, N, 4]`, and how many each level has. Kept, so that a trace sees a constant."""
        from torchvision.models.detection.image_list import ImageList

        size = (int(padded.shape[2]), int(padded.shape[3]))
        if (key := (size, padded.device)) not in self._anchors:
            levels = [feature[:1, :1].float() for feature in features]
            (anchors,) = generator(ImageList(padded[:1].float(), [size]), levels)
            counts = zip(levels, generator.num_anchors_per_location(), strict=True)
            self._anchors[key] = anchors[None], [level.numel() * each for level, each in counts]
        return self._anchors[key]

    @staticmethod
    def decode(coder: Any, deltas: Tensor, anchors: Tensor) -> Tensor:
        """Shift and scale `anchors` by `deltas`. Both end in an axis of 4, and the others broadcast."""
        x1, y1, x2, y2 = anchors.split(1, dim=-1)
        dx, dy, dw, dh = (
            delta / weight for delta, weight in zip(deltas.split(1, dim=-1), coder.weights, strict=True)
        )
        width, height = x2 - x1, y2 - y1
        x, y = x1 + (dx + 0.5) * width, y1 + (dy + 0.5) * height
        half_w = dw.clamp(max=coder.bbox_xform_clip).exp() * width * 0.5
        half_h = dh.clamp(max=coder.bbox_xform_clip).exp() * height * 0.5
        return torch.cat([x - half_w, y - half_h, x + half_w, y + half_h], dim=-1)

    @staticmethod
    def clip(boxes: Tensor, pixels: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            limit = image_limits(mask)
            return torch.minimum(boxes.relu(), limit.unsqueeze(1) if boxes.ndim == 4 else limit)
        limits = (int(pixels.shape[3]), int(pixels.shape[2])) * 2
        return torch.cat(
            [side.clamp(0, limit) for side, limit in zip(boxes.split(1, -1), limits, strict=True)], -1
        )
