"""Telling apart the heads that give one tensor: YOLOv5, YOLOv8, YOLOX and rows of finished boxes."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from toolkit.export.heads import Reading, grid_cells
from toolkit.export.output_roles import (
    CONFIDENT,
    UNUSED,
    ambiguous,
    contradicted,
    is_unit_range,
    look_like_logits,
    share,
)
from toolkit.package.literals import Head
from toolkit.package.manifest import Layout
from toolkit.sources.boxes import are_labels
from toolkit.sources.source import Source

log = logging.getLogger(__name__)

# Where the box, the score and the label lie in rows of six. PaddleDetection puts the label first.
_ORDERS = ((0, 1, 2, 3, 4, 5), (0, 1, 2, 3, 5, 4), (2, 3, 4, 5, 1, 0))


def read_table(
    name: str, table: Tensor, head: Head | None, source: Source, size: tuple[int, int]
) -> Reading | None:
    """One tensor with a row or a column for each candidate."""
    if head in ("detr", "detr-sigmoid"):
        return None
    across = _lies_across(table, head, len(source.labels))
    rows = table.transpose(1, 2) if across else table
    _, count, width = rows.shape
    if width < (5 if head in (None, "yolov8") else 6) or (head == "boxes" and width != 6):
        return None
    order = column_order(rows)
    what = f"{name} has {count:,} rows of {width} numbers"
    if head is None:
        head = _table_head(what, rows, bool(order), len(source.labels), across, size)
    elif head != source.head:
        _refuse_wrong_table(head, what, rows, bool(order), across, size)
    layout = Layout(transposed=across != (head == "yolov8"))
    if head == "boxes":
        layout = layout.model_copy(update={"columns": order if order != _ORDERS[0] else None})
    elif look_like_logits(rows[..., 4:]):
        layout = layout.model_copy(update={"logits": True})
    if head == "yolox" and not _may_be_offsets(rows, size):  # it was exported decoded
        layout = layout.model_copy(update={"box_format": "cxcywh"})
    return Reading(head, (name,), layout)


def _lies_across(table: Tensor, head: Head | None, classes: int) -> bool:
    """Whether each candidate is a column, as in YOLOv8, and not a row."""
    _, height, width = table.shape
    extras = (4, 5) if head is None else (4,) if head == "yolov8" else (5,)
    widths = [6] if head == "boxes" else [classes + extra for extra in extras if classes]
    if (height in widths) != (width in widths):
        return height in widths
    if min(height, width) < 5:
        return height > width
    across, down = is_unit_range(table[:, 4:]), is_unit_range(table[..., 4:])
    if across != down and width != 6 and max(height, width) < 4 * min(height, width):
        return across
    return head == "yolov8" if height == width else height < width and width != 6


def column_order(rows: Tensor) -> tuple[int, ...] | None:
    """Where the box, the score and the label lie, if these are rows of finished boxes."""
    return (
        next((order for order in _ORDERS if _has_labels(rows, order)), None) if rows.shape[2] == 6 else None
    )


def _has_labels(rows: Tensor, order: Sequence[int]) -> bool:
    scores, labels = rows[..., order[4]], rows[..., order[5]]
    return (
        are_labels(labels)
        and is_unit_range(scores[scores != UNUSED])
        and (order == _ORDERS[0] or not are_labels(scores))
    )


class _Objectness(NamedTuple):
    """Whether the fifth number is YOLOv5's objectness, and not YOLOv8's first class."""

    is_present: bool | None  # None: nothing shows
    evidence: Literal["slight", "fair", "clear"]
    why: str


def _objectness(rows: Tensor) -> _Objectness:
    scores = rows[..., 4:].sigmoid() if look_like_logits(rows[..., 4:]) else rows[..., 4:]
    fifth, best = scores[..., 0], scores[..., 1:].amax(2)
    both, alone = (int(((fifth > CONFIDENT) & which).sum()) for which in (best > CONFIDENT, best < 0.05))
    # Many classes' small scores add up too, but then the fifth is one like the rest.
    if share(fifth == 1) > 0.9 or share((scores[..., 1:].sum(2) > 0.2) & (fifth < 0.1 * best)) > 0.5:
        return _Objectness(
            True, "clear", "the last ones add up to much even in empty rows, as with objectness"
        )
    if both > alone:
        # A YOLOv8 may score two classes high at once, but hardly every time.
        is_always = both == int((fifth > CONFIDENT).sum()) == int((best > CONFIDENT).sum())
        why = "where the fifth is high, so is a later one, as with objectness"
        return _Objectness(True, "fair" if is_always else "slight", why)
    if alone:
        why = "where the fifth is high, no later one is, so it is not objectness"
        return _Objectness(False, "slight" if both else "clear", why)
    if bool((best > CONFIDENT).any() and (fifth[best > CONFIDENT] < 0.05).all()) and share(best > 0.05) < 0.1:
        return _Objectness(False, "slight", "a few rows score high for a class, and none for objectness")
    why = "nothing in the check images shows whether the fifth is objectness or a class"
    return _Objectness(None, "slight", why)


def _may_be_offsets(rows: Tensor, size: tuple[int, int]) -> bool:
    """YOLOX gives a row for each grid cell, with an offset in cells and the logarithm of a size."""
    is_small = rows[..., :2].abs().max() < max(size) / 4 and rows[..., 2:4].max() < 10
    return bool(is_small) and grid_cells(*size, rows.shape[1]) is not None


def _are_offsets(rows: Tensor, size: tuple[int, int]) -> bool:
    is_beyond_unit = rows[..., :4].min() < -0.5 or rows[..., :4].max() > 2
    return _may_be_offsets(rows, size) and bool(is_beyond_unit) and _objectness(rows).is_present is not False


def _table_head(
    what: str, rows: Tensor, has_labels: bool, classes: int, across: bool, size: tuple[int, int]
) -> Head:
    _, count, width = rows.shape
    has_grid, finds = grid_cells(*size, count) is not None, bool((rows[..., 4] > CONFIDENT).any())
    if has_labels and not bool((rows[..., 5] == 1).all()):
        return "boxes"
    if has_labels and classes != 1:
        raise ambiguous(f"{what}, and the last is always 1", ["yolov5", "boxes"])
    if width in (5, classes + 4):
        return "yolov8"
    if not across and _are_offsets(rows, size):
        return "yolox"
    has_objectness, evidence, why = _objectness(rows)
    if has_objectness and evidence == ("fair" if across else "slight"):
        has_objectness, why = None, "some boxes score high in the fifth and in a later one"
    if classes and width == classes + 5:
        has_objectness = True
    elif across and evidence != "fair":
        has_objectness = bool(has_objectness and evidence == "clear")  # few models but YOLOv8 lie this way
    elif has_objectness is None and width in (84, 85):
        has_objectness = width == 85  # COCO's 80 classes
    elif has_objectness is None and count % 3 == 0 and grid_cells(*size, count // 3) is not None:
        has_objectness = True  # YOLOv5's three anchors for each cell
    if has_objectness is None:
        raise ambiguous(f"{what}, and {why}", ["yolov5", "yolov8", *["yolox"] * has_grid])
    if has_objectness and has_grid and not finds:
        # YOLOX takes BGR in 0..255, so it sees nothing in the pixels that YOLOv5 takes.
        raise ambiguous(
            f"{what}, one for each cell, and nothing was found in the check images", ["yolov5", "yolox"]
        )
    return "yolov5" if has_objectness else "yolov8"


def _refuse_wrong_table(
    head: Head, what: str, rows: Tensor, has_labels: bool, across: bool, size: tuple[int, int]
) -> None:
    if head == "boxes" or rows.shape[2] == 5:
        return
    if has_labels and not is_unit_range(rows[..., 4:]):
        raise contradicted(head, f"{what}, and one of them is a label", "boxes")
    if head != "yolox" and _are_offsets(rows, size):
        raise contradicted(head, f"{what}, whose boxes are offsets from grid cells", "yolox")
    has_objectness, evidence, why = _objectness(rows)
    if evidence != "slight" and has_objectness == (head == "yolov8"):
        if evidence == "clear" or not across:
            raise contradicted(head, f"{what}, and {why}", "yolov5" if has_objectness else "yolov8")
        log.warning("The model may need --head yolov5: %s, and %s.", what, why)
