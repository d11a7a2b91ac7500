"""Hold a reading against the boxes that it yields. Correct it where the evidence is clear; else refuse it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from toolkit.errors import BadInput
from toolkit.export.heads import Decoder, Reading, grid_cells
from toolkit.export.output_roles import CONFIDENT
from toolkit.package.literals import BoxFormat
from toolkit.package.manifest import Canvas
from toolkit.sources.boxes import MOST_IN_NMS, are_labels, overlapping

log = logging.getLogger(__name__)

DEFAULT_IOU = 0.45
_PILE_IOU = 0.7
_MANY = 50  # boxes, enough that a pattern in all of them is no chance
_OTHER_READINGS = "Give another --head, or say what the boxes are with --box-format."


def check_scores(decoder: Decoder, outputs: Sequence[Tensor]) -> None:
    _, scores, labels = decoder.split(*outputs)
    head = decoder.reading.head
    if (best := float(scores.max())) > 1.001:
        raise BadInput(
            f"Read with the {head} head, the model gives a score of {best:.3g}, which is over 1. "
            "Choose another --head, or make the model apply its sigmoid."
        )
    if not are_labels(labels.float()):
        raise BadInput(
            "Read with the boxes head, the model's labels are not whole numbers. "
            "Return boxes, scores and labels in that order, or choose another --head."
        )


def with_box_format(reading: Reading, form: BoxFormat) -> Reading:
    usual = replace(reading, layout=reading.layout.model_copy(update={"box_format": None}))
    given = reading.layout.model_copy(update={"box_format": form})
    return usual if usual.box_format == form else replace(reading, layout=given)


def correct_box_format(decoder: Decoder, outputs: Sequence[Tensor], canvas: Canvas) -> Reading:
    reading, (numbers, scores, _) = decoder.reading, decoder.split(*outputs)
    used = (numbers.abs().sum(2) > 0) & (scores >= 0) & numbers.isfinite().all(2)
    if not reading.box_format or not used.any():
        return reading
    every, confident = numbers[used], numbers[used & (scores > CONFIDENT)]
    form, reasons = reading.box_format.removesuffix("n"), []
    peak, is_unit = float(every.abs().max()), reading.box_format.endswith("n")
    if is_unit != (peak <= 2) and not 2 < peak < 8:
        is_unit = not is_unit
        reasons.append(f"their largest number is {peak:.3g}")
    extent = torch.ones(2) if is_unit else torch.tensor([canvas.width, canvas.height])
    judged = confident if len(confident) else every
    fits = [name for name in ("cxcywh", "xywh", "xyxy") if _share_inside(judged, name, extent) > 0.9]
    backwards = (judged[:, 2:] < judged[:, :2] - 0.01 * extent).any(1)
    if form == "xyxy" and backwards.float().mean() > 0.1:
        why = f"as corners, {int(backwards.sum())} of {len(judged)} boxes would end before they begin"
        if len(sized := [name for name in fits if name != "xyxy"]) != 1:
            flags = " or ".join(f"--box-format {name}{'n' * is_unit}" for name in ("cxcywh", "xywh"))
            raise BadInput(f"The model's boxes are not corners: {why}. Say what they are: {flags}.")
        form = sized[0]
        reasons.append(why)
    elif form == "cxcywh" and bool((every[:, 2:] >= every[:, :2]).all()):
        sized_rows = len(every[(every[:, 2:] > every[:, :2]).all(1)].unique(dim=0))
        why, fits_only_so = "the last two numbers of every box are above the first two", fits == ["xyxy"]
        is_several = len(confident) and bool(((confident - confident[0]).abs() > 0.05 * extent.max()).any())
        if (is_several and fits_only_so) or (sized_rows >= _MANY and _is_spread(every, extent)):
            form = "xyxy"
            reasons.append(why)
        elif len(confident) and "xyxy" in fits and (fits_only_so or _is_rows_of_five(decoder)):
            flags = " or ".join(f"--box-format {name}{'n' * is_unit}" for name in ("cxcywh", "xyxy"))
            raise BadInput(f"The model's boxes may be corners: {why}. Say what they are: {flags}.")
    if reasons:
        reading = with_box_format(reading, cast(BoxFormat, form + "n" * is_unit))
        log.warning(
            "Reading the boxes as %s: %s. --box-format overrides this.",
            reading.box_format,
            ", and ".join(reasons),
        )
    return reading


def _is_rows_of_five(decoder: Decoder) -> bool:
    """Corners and a score are as usual there as a YOLOv8 with one class."""
    return decoder.reading.head == "yolov8" and decoder.layout.transposed and decoder.classes == 1


def _share_inside(numbers: Tensor, form: str, extent: Tensor) -> float:
    first, second = numbers[:, :2], numbers[:, 2:]
    low = first - second / 2 if form == "cxcywh" else first
    high = second if form == "xyxy" else low + second
    return float(((low > -0.03 * extent) & (high < 1.03 * extent) & (high >= low)).all(1).float().mean())


def _is_spread(numbers: Tensor, extent: Tensor) -> bool:
    """A centre far to the right or below seldom has a size that is larger still."""
    return bool((numbers[:, :2] > 0.6 * extent).any(1).float().mean() > 0.1)


def refuse_degenerate_boxes(decoder: Decoder, outputs: Sequence[Tensor], canvas: Canvas) -> None:
    numbers, scores, _ = decoder.split(*outputs)
    boxes, head = decoder.to_corners(numbers), decoder.reading.head
    if len(confident := boxes[scores > CONFIDENT]):
        sides = (confident[:, 2:] - confident[:, :2]).amin(1)
        if (thin := int((sides < 1).sum())) > len(confident) / 2:
            raise BadInput(
                f"Read with the {head} head, {thin} of the {len(confident)} boxes found are under a pixel "
                f"wide or high. {_OTHER_READINGS}"
            )
        extent = torch.tensor([canvas.width, canvas.height])
        if bool((boxes[..., 2:] < extent / 8).all()):
            raise BadInput(
                f"Read with the {head} head, every box lies in the top left corner of its image. "
                f"{_OTHER_READINGS}"
            )
        if bool(((confident[:, :2] > extent) | (confident[:, 2:] < 0)).any(1).float().mean() > 0.5):
            raise BadInput(
                f"Read with the {head} head, most boxes found lie outside the {canvas.height}x{canvas.width} "
                f"input. Check --size. {_OTHER_READINGS}"
            )


def add_missing_nms(decoder: Decoder, outputs: Sequence[Tensor], canvas: Canvas) -> Reading:
    """For a reading without NMS, whose boxes should be final."""
    reading = decoder.reading
    boxes, scores, labels = (each[:, :MOST_IN_NMS] for each in decoder(*outputs)[:3])
    found = scores > CONFIDENT
    pairs = overlapping(boxes, _PILE_IOU) & (labels.unsqueeze(2) == labels.unsqueeze(1))
    copies, total = int((pairs.tril(-1).any(2) & found).sum()), int(found.sum())
    is_dense = (
        decoder.count > MOST_IN_NMS or grid_cells(canvas.height, canvas.width, decoder.count) is not None
    )
    if copies and copies >= total / 3:
        why = f"{copies} of the {total} boxes found are near copies of a better one"
    elif reading.head == "boxes" and is_dense and len(reading.reads) == 1 and (copies or not total):
        why = f"the model gives {decoder.count:,} boxes an image, as a dense head does before NMS"
    else:
        return reading
    if reading.head != "boxes":
        log.warning("The model may need NMS: %s. Give --iou %g to add it.", why, DEFAULT_IOU)
        return reading
    log.warning("Adding NMS at IoU %g: %s. Give --iou to change that; --iou 1 keeps all.", DEFAULT_IOU, why)
    return replace(reading, nms_iou=DEFAULT_IOU)
