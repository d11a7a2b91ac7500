"""The outputs of a graph that has run its own NMS, as rows of corners, a score and a label."""

import torch
from torch import Tensor

from toolkit.export.layouts.boxes import LAYOUTS
from toolkit.export.layouts.layout import Decoder, Misfit, NamedOutputs, Reading, Seen, as_corners
from toolkit.package.literals import BoxFormat
from toolkit.package.manifest import Canvas
from toolkit.sources.boxes import are_labels
from toolkit.sources.source import Source

_LEAST_ROWS = 64  # so that no count of boxes passes for the numbers of one
_NO_SOURCE = Source(torch.nn.Identity(), b"")


class Finished:
    """The first outputs with a box in them settle how all are read."""

    def __init__(self, canvas: Canvas, form: BoxFormat = "xyxy") -> None:
        self._canvas, self._form, self._is_normalised = canvas, form, False
        self._decoder: Decoder | None = None

    def rows(self, outputs: NamedOutputs, images: int) -> Tensor:
        """`[images, rows, 6]`, with a score of 0 in unused rows. Raises `Misfit`."""
        counts = [
            each.flatten()
            for name, each in outputs.items()
            if "num" in name.lower() and each.numel() == images
        ]
        outputs = _batched(outputs, images)
        if not any(each.any() for each in outputs.values()):
            return torch.zeros(images, _LEAST_ROWS, 6)
        decoder = self._decoder or self._decoder_for(outputs)
        boxes, scores, labels = decoder.split(*(outputs[name].float() for name in decoder.reading.reads))
        if counts:  # the rows after those may be stale
            is_used = torch.arange(scores.shape[1]) < counts[0][:, None]
            scores, labels = scores.where(is_used, 0), labels.where(is_used, 0)
        if not are_labels(labels.float().nan_to_num()):
            raise Misfit("they are not finished boxes")
        if self._decoder is None and ((scores > 0) & (scores < 1)).any():
            self._decoder, self._is_normalised = decoder, bool(boxes[scores > 0].max() <= 2)
        boxes = as_corners(boxes, self._form) * (decoder.extent if self._is_normalised else 1)
        return torch.cat([boxes, scores.relu().unsqueeze(2), labels.float().unsqueeze(2)], dim=2)

    def _decoder_for(self, outputs: NamedOutputs) -> Decoder:
        (layout,) = LAYOUTS
        match = layout.match(Seen(outputs, _NO_SOURCE, self._canvas.size, is_stated=True))
        if match is None or match.needs_nms:
            raise Misfit("they are not finished boxes")
        reading = Reading(layout, match.reads, match.arrangement)
        decoder = reading.decoder_for(outputs, self._canvas, _NO_SOURCE)
        assert decoder
        return decoder


def _batched(outputs: NamedOutputs, images: int) -> NamedOutputs:
    """With the batch first, enough rows, and no count, mask or keypoint."""
    flat = [each for each in outputs.values() if each.ndim == 2 and each.shape[1] == 7]
    if flat and len(outputs) == 1:  # YOLOv7's, whose first column is the image
        parts = [flat[0][flat[0][:, 0] == image, 1:] for image in range(images)]
        outputs = {"rows": torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)}
    elif images == 1 and all(each.ndim < 3 for each in outputs.values()):
        outputs = {name: each[None] for name, each in outputs.items()}
    outputs = {name: each for name, each in outputs.items() if each.ndim > 1}
    widest = max((each for each in outputs.values() if each.ndim == 3), key=torch.numel, default=None)
    rows = 0 if widest is None else widest.shape[1]
    kept = {
        name: each for name, each in outputs.items() if each.shape[1] == rows and "num" not in name.lower()
    }
    kept = {name: each[..., :6] if each.ndim == 3 else each for name, each in kept.items()}
    more = max(_LEAST_ROWS - rows, 0)
    return {
        name: torch.cat([each, each.new_zeros(images, more, *each.shape[2:])], 1)
        for name, each in kept.items()
    }
