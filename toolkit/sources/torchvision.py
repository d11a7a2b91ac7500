"""torchvision's detectors. Their own forward loops over images, so it is redone here for a whole batch."""

from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from toolkit.runtime.detections import Detections
from toolkit.sources.faster_rcnn import FasterRcnn
from toolkit.sources.source import Detect, OwnLibrary, Source, as_detections, unsupported
from toolkit.sources.torchvision_common import Anchored


class OneStage(Anchored):
    """SSD, SSDlite, RetinaNet and FCOS: a box and all class scores for every anchor."""

    def forward(self, pixels: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        model, padded = self.model, self.pad(pixels)
        features = model.backbone(padded)
        features = [features] if isinstance(features, Tensor) else list(features.values())
        outputs = {name: tensor.float() for name, tensor in model.head(features).items()}
        anchors, _ = self.anchors(model.anchor_generator, padded, features)
        logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
        if "bbox_ctrness" in outputs:
            scores = (logits.sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
            boxes = model.box_coder.decode(deltas, anchors)
        else:
            is_ssd = "SSD" in _families(model)
            # SSD's class 0 is the background.
            scores = (
                torch.nn.functional.pad(logits.softmax(2)[..., 1:], (1, 0)) if is_ssd else logits.sigmoid()
            )
            boxes = self.decode(model.box_coder, deltas, anchors)
        return {"boxes": self.clip(boxes, pixels, mask), "scores": scores * (scores > model.score_thresh)}


def _families(model: torch.nn.Module) -> set[str]:
    return {
        kind.__name__
        for kind in type(model).__mro__
        if kind.__module__.startswith("torchvision.models.detection")
    }


def adapt(source: Source) -> Source:
    model: Any = source.module
    families = _families(model)
    if "GeneralizedRCNN" in families:
        if model.roi_heads.has_mask():
            raise unsupported(type(model).__name__, "masks")
        if model.roi_heads.has_keypoint():
            raise unsupported(type(model).__name__, "keypoints")
        module: Anchored = FasterRcnn(model)
        settings = model.roi_heads
    elif families & {"SSD", "RetinaNet", "FCOS"}:
        module, settings = OneStage(model), model
    else:
        return source
    transform = model.transform
    if transform.fixed_size:
        source = replace(source, size=transform.fixed_size[::-1], stride=None, resize="stretch")
    else:
        sides = min(transform.min_size[-1], transform.max_size), transform.max_size
        wide, *tall = bounds = tuple(dict.fromkeys([sides, sides[::-1]]))
        source = replace(source, size=wide, further_sizes=tuple(tall), bounds=bounds, resize="letterbox")

    def start(device: str, iou: float | None) -> Detect:
        def detect(image: np.ndarray) -> Detections:
            pixels = torch.tensor(image, device=device).permute(2, 0, 1) / 255
            chosen = settings.nms_thresh if iou is None else iou
            with torch.no_grad(), mock.patch.object(settings, "nms_thresh", chosen):
                found = model([pixels])[0]
            return as_detections(found["boxes"], found["scores"], found["labels"])

        return detect

    return replace(
        source,
        module=module,
        head="boxes",
        filter="opencv-linear",  # the same as its bilinear filter, but for rounding
        takes_mask=True,
        library=OwnLibrary("torchvision", start),
        mean=tuple(transform.image_mean),
        std=tuple(transform.image_std),
        nms_iou=settings.nms_thresh,
        multi_label=True,
        max_detections=settings.detections_per_img,
        original=module.original,
    )
