"""Ultralytics' own predict. Their package is optional, and is imported only for their own models."""

import copy
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from toolkit.accuracy.matching import WEAKEST
from toolkit.images.masks import Masks, Region, trimmed
from toolkit.package.literals import Size
from toolkit.runtime.detections import Detections
from toolkit.sources.source import Detect, OwnLibrary, Source, as_detections


def own_library(model: torch.nn.Module | Path, kind: str, source: Source) -> OwnLibrary | None:
    """`kind` is their name for the task, or rtdetr."""
    # It tells an exported file's format by the name alone.
    is_readable = not isinstance(model, Path) or model.suffix in (".onnx", ".torchscript")
    if not (is_readable and importlib.util.find_spec("ultralytics")):
        return None

    # It would otherwise install packages and look for the network. What it sets must not reach workers.
    @mock.patch.dict(os.environ, YOLO_AUTOINSTALL="false", YOLO_OFFLINE="1", YOLO_VERBOSE="false")
    def start(device: str, iou: float | None) -> Detect:
        from ultralytics.models import rtdetr, yolo
        from ultralytics.utils.callbacks import get_default_callbacks

        network: Any = str(model) if isinstance(model, Path) else copy.deepcopy(model)
        settings = {
            "conf": WEAKEST,
            "imgsz": list(source.size or (640, 640)),
            "rect": True,
            "save": False,
            "verbose": False,
        }
        settings |= {"mode": "predict", "device": device, "agnostic_nms": source.is_agnostic}
        if iou is not None:
            settings["iou"] = iou
        if not isinstance(network, str):
            network.model[-1].export = False
            if getattr(network, "end2end", False):
                settings["nms"] = False
        predictors = {
            "rtdetr": rtdetr.RTDETRPredictor,
            "segment": yolo.segment.SegmentationPredictor,
            "pose": yolo.pose.PosePredictor,
            "obb": yolo.obb.OBBPredictor,
        }
        predictor: Any = predictors.get(kind, yolo.detect.DetectionPredictor)(overrides=settings)
        predictor.callbacks = get_default_callbacks()  # without those that send analytics
        threads = torch.get_num_threads()
        predictor.setup_model(network, verbose=False)
        torch.set_num_threads(threads)  # it sets up to eight, whatever share of the cores this process has

        def detect(image: np.ndarray) -> Detections:
            is_grey = source.channels == 1
            pixels = np.array(Image.fromarray(image).convert("L"))[..., None] if is_grey else image[..., ::-1]
            return from_results(predictor(np.ascontiguousarray(pixels))[0], kind)

        return detect

    return OwnLibrary("Ultralytics", start)


def from_results(results: Any, kind: str) -> Detections:
    if kind == "obb":
        boxes = results.obb
        hulls = boxes.xyxy.clamp(min=0).minimum(boxes.conf.new_tensor(results.orig_shape[::-1] * 2))
        return as_detections(hulls, boxes.conf, boxes.cls, rotated=boxes.xywhr.float().cpu().numpy())
    further: dict[str, object] = {}
    if kind == "pose":
        points = results.keypoints.data.float().cpu().numpy()
        further["keypoints"] = np.pad(points, [(0, 0), (0, 0), (0, 3 - points.shape[2])], constant_values=1)
    elif kind == "segment":
        regions = _Enlarged(results.masks.data if results.masks else (), results.orig_shape)
        further["masks"] = Masks(regions.size[0], regions.size[1], regions)
    return as_detections(results.boxes.xyxy, results.boxes.conf, results.boxes.cls, **further)


@dataclass(frozen=True)
class _Enlarged(Sequence[Region]):
    """Their masks are on their canvas. All at once in a large image's pixels, they would take gigabytes."""

    masks: Any
    size: Size

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, index: Any) -> Any:
        from ultralytics.utils.ops import scale_masks

        return trimmed((scale_masks(self.masks[index][None, None], self.size)[0, 0] > 0.5).cpu().numpy())
