import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from toolkit.errors import BadInput
from toolkit.package.literals import BoxFormat, Filter, Head, Resize, Size
from toolkit.package.manifest import Quantization, Rgb
from toolkit.runtime.detections import Detections

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CANVAS_BOXES = "shares_of_canvas"

Detect = Callable[[np.ndarray], Detections]  # for a uint8 RGB image of any size, best first


@dataclass(frozen=True)
class OwnLibrary:
    """The model as its own library runs it, with none of wtk's resizing or decoding."""

    name: str
    start: Callable[[str, float | None], Detect]  # given the module's device, and --iou


@dataclass(frozen=True)
class Cut:
    """The module is a file's graph up to its own NMS."""

    operator: str
    run_whole: Callable[[torch.Tensor], Mapping[str, torch.Tensor]]  # the file as it came, on one image


@dataclass(frozen=True)
class Source:
    """`module` takes normalised float `[batch, channels, H, W]`. None means that the model does not say."""

    module: torch.nn.Module
    definition: bytes  # whatever, besides the weights, decides what the module computes
    channels: int = 3
    takes_bytes: bool = False  # pixels from 0 to 255, which it scales itself
    size: Size | None = None
    further_sizes: tuple[Size, ...] = ()  # where one size cannot hold every image as the model sees it
    is_size_fixed: bool = False
    stride: int | None = 32  # of the sizes that suit it. None: it was trained at its own size alone.
    bounds: tuple[Size, ...] = ()  # its library scales an image to fill one of these
    filter: Filter = "bilinear"
    takes_mask: bool = False  # as a second argument: float `[batch, H, W]`, 1 on the image and 0 on padding
    has_canvas_boxes: bool = False  # as the output CANVAS_BOXES, for a model that may have learnt those
    head: Head | None = None
    box_format: BoxFormat | None = None
    background: int | None = None  # a column of its class scores
    logits: Head | None = None  # the head to use if the outputs turn out to be logits and boxes
    resize: Resize | None = None
    mean: Rgb | None = None
    std: Rgb | None = None
    usually_normalised: str | None = None  # the family, if it is and this model does not say
    labels: tuple[str, ...] = ()
    keypoints: tuple[int, int] | None = None  # how many, and the numbers of each
    nms_iou: float | None = None  # the NMS that the family applies to these outputs
    usual_iou: float | None = None  # the family's, if the outputs turn out to need NMS
    is_agnostic: bool = False  # its NMS suppresses across classes
    cut: Cut | None = None
    multi_label: bool = False  # a box is a candidate for every class, not just its best
    max_detections: int | None = None
    # Where `module` redoes a family's own post-processing: that original, to check it by. It takes RGB in
    # 0..1 that is scaled already, and the size to pad that to.
    original: Callable[[torch.Tensor, Size], Mapping[str, torch.Tensor]] | None = None
    library: OwnLibrary | None = None
    quantization: Quantization | None = None  # if it is in INT8 already

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.definition)
        for name, tensor in self.module.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def label_names(names: object) -> tuple[str, ...]:
    """Class names from a list, or from a mapping whose keys are ids."""
    if isinstance(names, Mapping) and names and all(str(key).isdecimal() for key in names):
        by_id = {int(key): str(name) for key, name in names.items()}
        return tuple(by_id.get(index, str(index)) for index in range(max(by_id) + 1))
    return tuple(map(str, names)) if isinstance(names, Sequence) and not isinstance(names, str) else ()


def keypoint_shape(stated: object) -> tuple[int, int] | None:
    """From a model's kpt_shape."""
    match stated:
        case None:
            return None
        case [int(count), (2 | 3) as numbers] if count > 0:
            return count, numbers
    raise BadInput(f"The model's kpt_shape is {stated!r}. Make it the number of points, and then 2 or 3.")


def as_detections(
    boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, **further: Any
) -> Detections:
    found = Detections(
        *(each.cpu().numpy() for each in (boxes.float(), scores.float(), labels.int())), **further
    )
    return found.take(np.argsort(-found.scores, kind="stable"))


def unsupported(model: str, kind: str) -> BadInput:
    return BadInput(
        f"{model} predicts {kind}, which wtk reads only in the layouts of Ultralytics' YOLOv8, 11 and 26. "
        "Use one of those, or a model of boxes alone."
    )
