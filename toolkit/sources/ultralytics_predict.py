"""Ultralytics' own predict. Their package is optional, and is imported only for their own models."""

import copy
import importlib.util
import os
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from toolkit.accuracy.matching import WEAKEST
from toolkit.package.literals import Size
from toolkit.runtime.detections import Detections
from toolkit.sources.source import Detect, OwnLibrary, as_detections


def own_library(model: torch.nn.Module | Path, is_rt_detr: bool, size: Size) -> OwnLibrary | None:
    # It tells an exported file's format by the name alone.
    is_readable = not isinstance(model, Path) or model.suffix in (".onnx", ".torchscript")
    if not (is_readable and importlib.util.find_spec("ultralytics")):
        return None

    # It would otherwise install packages and look for the network. What it sets must not reach workers.
    @mock.patch.dict(os.environ, YOLO_AUTOINSTALL="false", YOLO_OFFLINE="1", YOLO_VERBOSE="false")
    def start(device: str, iou: float | None) -> Detect:
        from ultralytics.models.rtdetr import RTDETRPredictor
        from ultralytics.models.yolo.detect import DetectionPredictor
        from ultralytics.utils.callbacks import get_default_callbacks

        network: Any = str(model) if isinstance(model, Path) else copy.deepcopy(model)
        settings = {"conf": WEAKEST, "imgsz": list(size), "rect": True, "save": False, "verbose": False}
        settings |= {"mode": "predict", "device": device}
        if iou is not None:
            settings["iou"] = iou
        if not isinstance(network, str):
            network.model[-1].export = False
            if getattr(network, "end2end", False):
                settings["nms"] = False
        predictor: Any = (RTDETRPredictor if is_rt_detr else DetectionPredictor)(overrides=settings)
        predictor.callbacks = get_default_callbacks()  # without those that send analytics
        predictor.setup_model(network, verbose=False)

        def detect(image: np.ndarray) -> Detections:
            boxes = predictor(np.ascontiguousarray(image[..., ::-1]))[0].boxes
            return as_detections(boxes.xyxy, boxes.conf, boxes.cls)

        return detect

    return OwnLibrary("Ultralytics", start)
