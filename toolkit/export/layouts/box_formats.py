"""What a box's four numbers are, where a model departs from its layout's usual format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from toolkit.export.layouts.layout import Decoder, Misfit, Reading, as_corners
from toolkit.export.layouts.values import CONFIDENT, share
from toolkit.package.literals import BOX_FORMATS, BoxFormat
from toolkit.runtime.detections import box_iou

_MANY = 50  # boxes, enough that a pattern in all of them is no chance


class OtherFormat(Misfit):
    def __init__(self, why: str, formats: Sequence[str] = BOX_FORMATS) -> None:
        super().__init__(why)
        self.formats = formats  # that are worth trying


def with_box_format(reading: Reading, form: BoxFormat) -> Reading:
    stated = None if form == reading.layout.box_format else form
    return replace(reading, arrangement=reading.arrangement.model_copy(update={"box_format": stated}))


def find_box_format(decoder: Decoder, outputs: Sequence[Tensor]) -> tuple[BoxFormat, str] | None:
    """The one that the numbers allow, and why, if that is not the decoder's own."""
    usual, (numbers, scores, _) = decoder.reading.box_format, decoder.split(*outputs)
    used = (numbers.abs().sum(2) > 0) & (scores >= 0) & numbers.isfinite().all(2)
    if not usual or not used.any():
        return None
    every, confident = numbers[used], numbers[used & (scores > CONFIDENT)]
    form, reasons = usual.removesuffix("n"), []
    peak, is_unit = float(every.abs().max()), usual.endswith("n")
    if is_unit != (peak <= 2) and not 2 < peak < 8:
        is_unit = not is_unit
        reasons.append(f"their largest number is {peak:.3g}")
    extent, unit = torch.ones(2) if is_unit else decoder.extent[:2], "n" * is_unit
    judged = confident if len(confident) else every
    fits = [name for name in ("cxcywh", "xywh", "xyxy") if _share_inside(judged, name, extent) > 0.9]
    backwards = (judged[:, 2:] < judged[:, :2] - 0.01 * extent).any(1)
    if form == "xyxy" and share(backwards) > 0.1:
        why = f"as corners, {int(backwards.sum())} of {len(judged)} boxes would end before they begin"
        if len(sized := [name for name in fits if name != "xyxy"]) != 1:
            raise OtherFormat(f"its boxes are not corners: {why}", [f"cxcywh{unit}", f"xywh{unit}"])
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
            raise OtherFormat(f"its boxes may be corners: {why}", [f"cxcywh{unit}", f"xyxy{unit}"])
    return (cast(BoxFormat, form + unit), ", and ".join(reasons)) if reasons else None


def has_y_first(decoder: Decoder, outputs: Sequence[Tensor], moved: Sequence[Tensor], shift: int) -> bool:
    """Whether the second number of a box follows the images, which `moved` are of, to the right."""
    (before, scores, _), (after, later, _) = decoder.split(*outputs), decoder.split(*moved)
    form, follows = decoder.reading.box_format or "xyxy", []
    scale = decoder.extent if form.endswith("n") else 1
    orders: tuple[BoxFormat, ...] = "xyxy", "yxyx"
    for order in orders:
        first, second = (as_corners(boxes, order) * scale for boxes in (before, after))
        first = first + torch.tensor([shift, 0, shift, 0])
        pairs = zip(first, scores > CONFIDENT, second, later > CONFIDENT, strict=True)
        overlaps = (box_iou(a[kept][:_MANY].numpy(), b[also].numpy()) for a, kept, b, also in pairs)
        follows.append(sum(int((each.max(1, initial=0) > 0.8).sum()) for each in overlaps))
    return follows[1] > 2 * follows[0] + 1


def _is_rows_of_five(decoder: Decoder) -> bool:
    """Corners and a score are as usual there as a YOLOv8 with one class."""
    return decoder.reading.head == "yolov8" and decoder.arrangement.transposed and decoder.classes == 1


def _share_inside(numbers: Tensor, form: str, extent: Tensor) -> float:
    first, second = numbers[:, :2], numbers[:, 2:]
    low = first - second / 2 if form == "cxcywh" else first
    high = second if form == "xyxy" else low + second
    return float(((low > -0.03 * extent) & (high < 1.03 * extent) & (high >= low)).all(1).float().mean())


def _is_spread(numbers: Tensor, extent: Tensor) -> bool:
    """A centre far to the right or below seldom has a size that is larger still."""
    return bool((numbers[:, :2] > 0.6 * extent).any(1).float().mean() > 0.1)


def refuse_degenerate_boxes(decoder: Decoder, outputs: Sequence[Tensor]) -> None:
    numbers, scores, _ = decoder.split(*outputs)
    boxes, extent = decoder.to_corners(numbers), decoder.extent[:2]
    if not len(found := boxes[scores > CONFIDENT]):
        return
    if (thin := int(((found[:, 2:] - found[:, :2]).amin(1) < 1).sum())) > len(found) / 2:
        raise OtherFormat(f"{thin} of the {len(found)} boxes found are under a pixel wide or high")
    if bool((boxes[..., 2:] < extent / 8).all()):
        raise OtherFormat("every box lies in the top left corner of its image")
    if share(((found[:, :2] > extent) | (found[:, 2:] < 0)).any(1)) > 0.5:
        raise OtherFormat(
            f"most boxes found lie outside the {extent[1]:.0f}x{extent[0]:.0f} input. Check --size"
        )
