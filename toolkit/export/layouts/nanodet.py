"""NanoDet and PicoDet: for each stride, class scores, and a distribution of the distance to each edge."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from toolkit.export.layouts.layout import (
    Decoder,
    Layout,
    Match,
    Misfit,
    Reading,
    Seen,
    Shape,
    Triple,
    UsualInput,
)
from toolkit.export.layouts.values import cells_at, is_unit_range, look_like_logits
from toolkit.package.literals import Size
from toolkit.package.manifest import Arrangement, Canvas
from toolkit.sources.boxes import best_class
from toolkit.sources.source import IMAGENET_MEAN, IMAGENET_STD, Source

ENCODING, IOU = "distributions of distances from grid cells", 0.6
_STRIDES = 4, 8, 16, 32, 64, 128
_LEAST_BINS = 4


def _stride(shape: Shape, size: Size) -> int | None:
    """Of an output `[cells, numbers]` or `[numbers, rows, columns]`."""
    for stride in _STRIDES:
        grid = tuple(-(-side // stride) for side in size)
        if tuple(shape[1:]) == grid or (len(shape) == 2 and shape[0] == math.prod(grid)):
            return stride
    return None


def _rows(output: Tensor) -> Tensor:
    return output.flatten(2).transpose(1, 2) if output.ndim == 4 else output


class DistanceDecoder(Decoder):
    centres: Tensor
    reaches: Tensor
    steps: Tensor

    def __init__(
        self, reading: Reading, canvas: Canvas, cells: Tensor, classes: int, bins: int, origin: float
    ) -> None:
        """Distances are from `origin` in each cell: 0 is its corner, and 0.5 its middle."""
        super().__init__(reading, canvas)
        self.count, self.classes, self.bins = len(cells), classes, bins
        self.register_buffer(
            "centres", ((cells[:, :2] + origin) * cells[:, 2:]).repeat(1, 2), persistent=False
        )
        self.register_buffer("reaches", cells[:, 2:] * torch.tensor([-1.0, -1, 1, 1]), persistent=False)
        self.register_buffer("steps", torch.arange(bins, dtype=torch.float32), persistent=False)

    def decoded(self, class_scores: Tensor, distributions: Tensor) -> Triple:
        scores, labels = best_class(class_scores, 2)
        shares = distributions.reshape(-1, self.count, 4, self.bins).softmax(3)
        return self.centres + (shares * self.steps).sum(3) * self.reaches, self.activated(scores), labels

    def to_corners(self, boxes: Tensor) -> Tensor:
        return boxes


class _Decoder(DistanceDecoder):
    """It takes each stride's scores, and then each stride's distributions."""

    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        strides = [_stride(shape, canvas.size) or 1 for shape in shapes[: len(shapes) // 2]]
        cells = torch.cat([cells_at(*canvas.size, stride) for stride in strides])
        classes, numbers = (shape[0 if len(shape) == 3 else 1] for shape in (shapes[0], shapes[-1]))
        super().__init__(reading, canvas, cells, classes, numbers // 4, origin=0.5)

    def split(self, *outputs: Tensor) -> Triple:
        rows, half = [_rows(each) for each in outputs], len(outputs) // 2
        return self.decoded(torch.cat(rows[:half], dim=1), torch.cat(rows[half:], dim=1))


def _match(is_paddles: bool, seen: Seen) -> Match | None:
    rows, by_stride = {name: _rows(each) for name, each in seen.outputs.items()}, defaultdict(list)
    for name, output in seen.outputs.items():
        if output.ndim in (3, 4) and (stride := _stride(output.shape[1:], seen.size)):
            by_stride[stride].append(name)
    pairs = [names for _, names in sorted(by_stride.items())]
    if len(pairs) < 2 or any(len(names) != 2 for names in pairs):
        return None

    def may_be_distributions(name: str) -> bool:
        return rows[name].shape[2] % 4 == 0 and rows[name].shape[2] >= 4 * _LEAST_BINS

    def are_scores(name: str) -> bool:
        return is_unit_range(rows[name]) or look_like_logits(rows[name])

    if not all(any(map(may_be_distributions, names)) for names in pairs):
        return None
    ordered = []
    for names in pairs:
        ways = [way for way in (names, names[::-1]) if are_scores(way[0]) and may_be_distributions(way[1])]
        if len(ways := [way for way in ways if is_unit_range(rows[way[0]])] or ways) != 1:
            raise Misfit(f"nothing shows which of {' and '.join(names)} holds the scores")
        ordered += ways
    scores, distributions = zip(*ordered, strict=True)
    if any(len({rows[name].shape[2] for name in names}) > 1 for names in (scores, distributions)):
        return None
    has_logits = not all(is_unit_range(rows[name]) for name in scores)
    # The two differ in how they are fed. Paddle gives itself away by its names for tensors.
    has_signature = any(".tmp_" in name for name in scores) == is_paddles
    return Match((*scores, *distributions), Arrangement(logits=has_logits or None), has_signature)


def _layout(is_paddles: bool, feed: UsualInput) -> Layout:
    return Layout(
        "picodet" if is_paddles else "nanodet",
        "for each stride, scores [batch, cells, classes] and distributions [batch, cells, 4 x bins]",
        functools.partial(_match, is_paddles),
        _Decoder,
        encoding=ENCODING,
        feed=feed,
        iou=IOU,
    )


LAYOUTS = [
    _layout(
        False, UsualInput("letterbox", bgr=True, mean=IMAGENET_MEAN, std=IMAGENET_STD, filter="opencv-linear")
    ),
    _layout(True, UsualInput("stretch", mean=IMAGENET_MEAN, std=IMAGENET_STD, filter="opencv-linear")),
]
