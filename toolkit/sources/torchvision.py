"""torchvision's detectors. Their own forward loops over images, so it is redone here for a whole batch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from toolkit.sources.faster_rcnn import FasterRcnn
from toolkit.sources.source import Source, unsupported
from toolkit.sources.torchvision_common import Anchored


class OneStage(Anchored):
    """SSD, SSDlite, RetinaNet and FCOS: a box and all class scores for every anchor."""

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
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
        return {"boxes": self.clip(boxes, pixels), "scores": scores * (scores > model.score_thresh)}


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
    width, height = transform.fixed_size or (transform.min_size[-1],) * 2
    return replace(
        source,
        module=module,
        size=(height, width),
        head="boxes",
        resize="stretch" if transform.fixed_size else "letterbox",
        mean=tuple(transform.image_mean),
        std=tuple(transform.image_std),
        nms_iou=settings.nms_thresh,
        multi_label=True,
        max_detections=settings.detections_per_img,
        original=module.original,
    )
