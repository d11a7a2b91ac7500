"""What a transformers image processor does to an image: as settings for wtk, and for real."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from toolkit.accuracy.matching import WEAKEST
from toolkit.errors import BadInput
from toolkit.images.fitting import scale_to_fill
from toolkit.package.literals import FILTERS, Filter, Size
from toolkit.runtime.detections import Detections
from toolkit.sources.source import IMAGENET_MEAN, IMAGENET_STD, Detect, Source, as_detections

log = logging.getLogger(__name__)

# What a family's processor does where its file does not say.
DETR = {"size": {"shortest_edge": 800, "longest_edge": 1333}, "do_normalize": True, "do_pad": True}
RT_DETR = {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False}
_USUAL_SHAPE = 7, 5  # width and height, between the 4:3 and the 3:2 of most photographs
_STRIDE = 32


def with_processing(source: Source, saved: Mapping[str, Any], usual: Mapping[str, Any]) -> Source:
    settings = {**usual, **{key: value for key, value in saved.items() if value is not None}}
    if not settings.get("do_resize", True):
        log.warning("This processor does not resize, and wtk does. Give your images' size with --size.")
    return _with_sizes(_with_scaling(replace(source, filter=_filter(settings)), settings), settings)


def _filter(settings: Mapping[str, Any]) -> Filter:
    stated = settings.get("resample", Image.Resampling.BILINEAR)
    is_rf_detr = str(settings.get("image_processor_type")).startswith("RfDetr")
    if is_rf_detr and stated == Image.Resampling.BILINEAR:  # it turns antialiasing off
        return "opencv-linear"
    for name in FILTERS:
        if stated in (name, getattr(Image.Resampling, name.upper(), name)):
            return name
    raise BadInput(f"The processor's resample is {stated!r}. Use one of Pillow's filters, 0 to 5.")


def _with_scaling(source: Source, settings: Mapping[str, Any]) -> Source:
    """wtk's mean and deviation are for pixels in 0..1, so they take in any other scale."""
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    mean, std = settings.get("image_mean") or IMAGENET_MEAN, settings.get("image_std") or IMAGENET_STD
    mean, std = (
        tuple((np.broadcast_to(values, 3) / scale).tolist())
        for values in ((mean, std) if settings["do_normalize"] else (0, 1))
    )
    return replace(source, mean=mean, std=std)


def _with_sizes(source: Source, settings: Mapping[str, Any]) -> Source:
    size = settings["size"]
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size", 1333)}
    padded = _pair(settings.get("pad_size")) if settings["do_pad"] else None
    if exact := _pair(size):
        if padded not in (None, exact):
            log.warning("This processor stretches images and then pads them. wtk leaves out the padding.")
        return replace(source, size=exact, stride=None)
    source = replace(source, has_canvas_boxes=bool(padded))
    if most := _pair(size, "max_"):
        return replace(source, size=padded or most, stride=None, bounds=(most,), resize="letterbox")
    short = size.get("shortest_edge") or size.get("longest_edge") or 800
    long = size.get("longest_edge") or 1333
    bounds = (min(short, long), long), (long, min(short, long))
    if padded:
        return replace(source, size=padded, stride=None, bounds=bounds, resize="letterbox")
    # Each image keeps its own shape. A stretch to a near shape costs less than padding does.
    scale = scale_to_fill(*_USUAL_SHAPE, bounds)
    across, down = (_STRIDE * max(1, round(side * scale / _STRIDE)) for side in _USUAL_SHAPE)
    wide, *tall = dict.fromkeys([(down, across), (across, down)])
    return replace(source, size=wide, further_sizes=tuple(tall), bounds=bounds)


def _pair(size: object, prefix: str = "") -> Size | None:
    if isinstance(size, Mapping):
        size = [size.get(f"{prefix}height"), size.get(f"{prefix}width")]
    elif prefix:
        return None
    return (size[0], size[1]) if isinstance(size, list | tuple) and all(size) else None


def start(name: str, model: Any, heeds_mask: bool, device: str, iou: float | None) -> Detect:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    @torch.no_grad()
    def detect(image: np.ndarray) -> Detections:
        inputs = processor(images=Image.fromarray(image), return_tensors="pt").to(device)
        height, width = image.shape[:2]
        if not heeds_mask and (mask := inputs.pop("pixel_mask", None)) is not None:
            # Such a model's boxes are shares of the padded image.
            height, width = height / mask[0, :, 0].float().mean(), width / mask[0, 0].float().mean()
        sizes = [(float(height), float(width))]
        (found,) = processor.post_process_object_detection(model(**inputs), WEAKEST, sizes)
        return as_detections(found["boxes"], found["scores"], found["labels"])

    return detect
