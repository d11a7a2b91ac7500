"""A layout's record, and the part of decoding that all layouts share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from toolkit.package.literals import BoxFormat, Filter, Head, Resize, Size
from toolkit.package.manifest import Arrangement, Canvas, Rgb
from toolkit.runtime.nms import Rule, rule_of
from toolkit.sources.boxes import MOST_IN_NMS, MOST_SORTED, Nms, as_candidates, best_first, corners
from toolkit.sources.source import Source

NamedOutputs = Mapping[str, Tensor]
Shape = Sequence[int]  # without the batch axis
Triple = tuple[Tensor, Tensor, Tensor]

DEFAULT_IOU = 0.45


class Misfit(Exception):
    """Outputs have a layout's shapes, and their values rule it out. It says why, as part of a sentence."""


@dataclass(frozen=True)
class Seen:
    """A model's outputs on the check images."""

    outputs: NamedOutputs
    source: Source
    size: Size
    is_stated: bool = False  # the model itself names the layout, so no value is held against that


@dataclass(frozen=True)
class Match:
    """Which outputs a layout reads, and how they differ from its usual form."""

    reads: tuple[str, ...]
    arrangement: Arrangement = field(default_factory=Arrangement)
    has_signature: bool = False  # they show what sets this layout apart, so nobody need name it
    needs_nms: bool = True


@dataclass(frozen=True)
class UsualInput:
    """How a layout's models usually take their images."""

    resize: Resize = "letterbox"
    centred: bool = True
    bgr: bool = False
    mean: Rgb = (0, 0, 0)
    std: Rgb = (1, 1, 1)
    filter: Filter | None = None


@dataclass(frozen=True)
class Layout:
    head: Head
    expects: str  # its shapes, in words
    match: Callable[[Seen], Match | None]  # None if the shapes are others. It may raise `Misfit`.
    decoder: Callable[["Reading", Canvas, Sequence[Shape], Source], "Decoder"] | None
    box_format: BoxFormat | None = None  # None: its decoder works the boxes out from `encoding`
    encoding: str = ""
    feed: UsualInput = UsualInput()
    iou: float = DEFAULT_IOU  # if it needs NMS
    must_be_named: bool = False  # its signature is reason only to ask


@dataclass(frozen=True)
class Reading:
    """How one model's outputs become detections."""

    layout: Layout
    reads: tuple[str, ...]
    arrangement: Arrangement = field(default_factory=Arrangement)
    nms_iou: float | None = None
    agnostic: bool = False
    wants_final_boxes: bool = False  # so any NMS goes into the graph

    @property
    def head(self) -> Head:
        return self.layout.head

    @property
    def rule(self) -> Rule | None:
        return rule_of(self.head, self.nms_iou, self.agnostic)

    @property
    def gives_candidates(self) -> bool:
        return self.nms_iou is not None and not self.wants_final_boxes

    @property
    def has_nms_inside(self) -> bool:
        return self.nms_iou is not None and self.wants_final_boxes

    @property
    def box_format(self) -> BoxFormat | None:
        return self.arrangement.box_format or self.layout.box_format

    def decoder(self, shapes: Sequence[Shape], canvas: Canvas, source: Source) -> "Decoder | None":
        """`shapes` are those of the outputs that it reads."""
        if self.layout.decoder is None:
            return None
        decoder = self.layout.decoder(self, canvas, shapes, source)
        if self.has_nms_inside and self.rule:
            decoder.nms = Nms(decoder.rows, self.rule.iou, self.agnostic)
        return decoder.eval()

    def decoder_for(self, outputs: NamedOutputs, canvas: Canvas, source: Source) -> "Decoder | None":
        return self.decoder([outputs[name].shape[1:] for name in self.reads], canvas, source)


def as_corners(boxes: Tensor, form: BoxFormat) -> Tensor:
    """In the same unit."""
    if form.startswith("cxcywh"):
        return corners(boxes)
    if form.startswith("xywh"):
        return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], dim=2)
    if form.startswith("yxyx"):
        top, left, bottom, right = boxes.split(1, dim=2)
        return torch.cat([left, top, right, bottom], dim=2)
    return boxes


class Decoder(torch.nn.Module):
    """Subclasses take the outputs apart. This converts the boxes. Final ones it also sorts, with any NMS."""

    extent: Tensor
    count: int  # of the model's candidates
    classes: int | None = None

    def __init__(self, reading: Reading, canvas: Canvas) -> None:
        super().__init__()
        self.reading, self.arrangement = reading, reading.arrangement
        extent = torch.tensor([canvas.width, canvas.height] * 2, dtype=torch.float32)
        self.register_buffer("extent", extent, persistent=False)
        self.nms: Nms | None = None

    @property
    def rows(self) -> int:
        """How many of the candidates the graph keeps."""
        if self.reading.gives_candidates:
            return self.count
        return min(self.count, MOST_IN_NMS if self.reading.has_nms_inside else MOST_SORTED)

    def split(self, *outputs: Tensor) -> Triple:
        """Each candidate's four numbers as the model gives them, its score and its label."""
        raise NotImplementedError

    def activated(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.arrangement.logits else scores

    def to_corners(self, boxes: Tensor) -> Tensor:
        boxes = as_corners(boxes, form := self.reading.box_format or "cxcywh")
        return boxes * self.extent if form.endswith("n") else boxes

    def forward(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        boxes, scores, labels = self.split(*(output.float() for output in outputs))
        # Labels travel as floats, for which every backend has GPU kernels.
        boxes, scores, labels = self.to_corners(boxes), scores.relu(), labels.float()
        if self.reading.gives_candidates:
            return (as_candidates(boxes, scores, labels),)
        boxes, scores, labels = best_first(boxes, scores, labels, self.rows)
        if self.nms:
            boxes, scores, labels = self.nms(boxes, scores, labels)
        return boxes, scores, labels.int()
