"""Ultralytics' models and the metadata in their files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from toolkit.errors import BadInput
from toolkit.package.literals import Head, Size
from toolkit.sources.boxes import are_labels, corners
from toolkit.sources.source import Source, keypoint_shape, label_names
from toolkit.sources.ultralytics_predict import own_library

USUAL_IOU = 0.7  # that of their predict
_SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb"}  # of each task's head
_REFUSED = {"semantic": "semantic masks", "depth": "depth"}


class RtDetr(torch.nn.Module):
    """RT-DETR gives centres and sizes in 0..1, then a score and a label, or in older releases all scores."""

    def __init__(self, network: torch.nn.Module, has_labels: bool) -> None:
        super().__init__()
        self.network, self.has_labels = network, has_labels

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        size = int(pixels.shape[2]), int(pixels.shape[3])
        return rt_detr_rows(_first(self.network(pixels)).float(), size, self.has_labels)


def rt_detr_rows(rows: torch.Tensor, size: Size, has_labels: bool) -> torch.Tensor:
    (x1, y1, x2, y2), (height, width) = corners(rows).split(1, dim=2), size
    rest = [rows[..., 4:]] if has_labels else [part.float() for part in rows[..., 4:].max(2, keepdim=True)]
    return torch.cat([x1 * width, y1 * height, x2 * width, y2 * height, *rest], dim=2)


def _first(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        return next(iter(output.values()))
    return output if isinstance(output, torch.Tensor) else output[0]


def with_metadata(source: Source, metadata: Mapping[str, Any], path: Path) -> Source:
    """Read what Ultralytics and classic YOLOv5 store in their TorchScript and ONNX files."""
    size = metadata.get("imgsz") or metadata.get("shape")
    source = replace(
        source,
        size=(int(size[-2]), int(size[-1])) if isinstance(size, list | tuple) and len(size) > 1 else None,
        labels=label_names(metadata.get("names")),
        keypoints=keypoint_shape(metadata.get("kpt_shape")),
    )
    if isinstance(options := metadata.get("args"), Mapping) and options.get("nms") is True and not source.cut:
        raise BadInput(
            "This file was exported with nms=True, which loops over images. Export it without, or as ONNX."
        )
    described = f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", "")
    parts = {getattr(part, "original_name", "") for part in source.module.modules()}
    is_rt_detr = "rtdetr" in described or "RTDETRDecoder" in parts
    task = str(metadata.get("task"))
    source = replace(source, channels=metadata.get("channels", 3))
    source = source if source.cut else replace(source, is_agnostic="yoloe" in described)
    if "task" in metadata:
        source = _as_predicted(source, path, "rtdetr" if is_rt_detr else task, metadata.get("stride"))
    return _with_head(source, task, is_rt_detr, metadata.get("end2end"))


def adapt(source: Source) -> Source:
    model: Any = source.module
    if not any(kind.__module__ == "ultralytics.nn.tasks" for kind in type(model).__mro__):
        return source
    head = model.model[-1]
    kinds = " ".join(kind.__name__.lower() for kind in type(head).__mro__)
    task = next(
        (task for task in (*_REFUSED, "segment", "pose", "obb", "classify") if task in kinds), "detect"
    )
    model.fuse(verbose=False)
    if "yoloe" in kinds:
        _fuse_classes(model, head)
    source = replace(source, channels=model.yaml.get("channels", 3), is_agnostic="yoloe" in kinds)
    head.export = True  # only the predictions, without what training needs
    source = replace(
        source, labels=label_names(model.names), keypoints=keypoint_shape(getattr(head, "kpt_shape", None))
    )
    source = _as_predicted(source, model, "rtdetr" if "rtdetr" in kinds else task, int(model.stride.max()))
    return _with_head(source, task, "rtdetr" in kinds, bool(getattr(head, "end2end", False)))


def _fuse_classes(model: Any, head: Any) -> None:
    """YOLOE's classes are embeddings of their names, which become the weights of its last convolutions."""
    if hasattr(head, "lrpc") or head.is_fused:
        return
    if not hasattr(model, "pe"):
        raise BadInput("This YOLOE model has no classes yet. Call set_classes on it, and save it again.")
    head.fuse(model.pe.float())


def _as_predicted(source: Source, model: torch.nn.Module | Path, kind: str, stride: object) -> Source:
    return replace(
        source,
        filter="opencv-linear",
        usual_iou=USUAL_IOU,
        stride=None if kind == "rtdetr" else max(32, stride if isinstance(stride, int) else 0),
        library=own_library(model, kind, source),
    )


def _with_head(source: Source, task: str, is_rt_detr: bool, end_to_end: bool | None) -> Source:
    if task in _REFUSED:
        raise BadInput(f"This Ultralytics model predicts {_REFUSED[task]}, and no objects. Use a detector.")
    if is_rt_detr:
        device = next(source.module.parameters(), torch.empty(0)).device
        with torch.no_grad():
            rows = _first(
                source.module.float().eval()(
                    torch.zeros(1, source.channels, *(source.size or (640, 640)), device=device)
                )
            )
        has_labels = rows.shape[2] == 6 and are_labels(rows[..., 5])
        return replace(source, module=RtDetr(source.module, has_labels), head="boxes", resize="stretch")
    head: Head | None = None
    if task == "classify":
        head, source = "raw", replace(source, filter="bilinear", stride=None)  # these are resized by Pillow
    elif task in _SUFFIXES and (task != "detect" or end_to_end is not None):
        # Files from before that key can be end to end only for boxes.
        head = cast(Head, ("boxes" if end_to_end else "yolov8") + _SUFFIXES[task])
    return replace(source, head=head)
