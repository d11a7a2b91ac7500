"""Masks, keypoints and rotated boxes: how a table's rows divide into classes and the rest."""

import functools
import math
from itertools import product

from torch import Tensor

from toolkit.export.layouts.layout import Layout, Match, Misfit, Seen
from toolkit.export.layouts.roles import find_roles, tables
from toolkit.export.layouts.tables import column_order, has_high_classes_in_empty_rows
from toolkit.export.layouts.task_decoders import Poses, RotatedBoxes, Segments
from toolkit.export.layouts.values import grid_cells, is_unit_range
from toolkit.package.literals import TASK_HEADS, Head, split_head
from toolkit.package.manifest import Arrangement
from toolkit.sources.boxes import are_labels
from toolkit.sources.source import Source, unsupported

_FURTHER = {"seg": "M", "pose": "keypoints x 3", "obb": "1"}
_DECODERS = {"seg": Segments, "pose": Poses, "obb": RotatedBoxes}
_BESIDES = {
    "seg": " and prototypes [batch, M, height, width]",
    "pose": ", or else a kpt_shape attribute, such as (17, 2)",
}


def _match(head: Head, seen: Seen) -> Match | None:
    (base, task), outputs = split_head(head), seen.outputs
    for name, transposed in product(tables(outputs), (False, True)):
        table = outputs[name].float()
        rows = table.transpose(1, 2) if (base == "yolov8") != transposed else table
        options: list[tuple[tuple[str, ...], tuple[int, ...]]] = [((), (1,))]
        if task == "seg":
            options = [((other,), (each.shape[1],)) for other, each in outputs.items() if each.ndim == 4]
        elif task == "pose":
            options = [((), shape) for shape in _keypoint_shapes(rows, base, seen.source)]
        for others, further in options:
            classes = rows[..., 4 : max(4, rows.shape[2] - math.prod(further))]
            if not _has_classes(classes, base):
                continue
            # Three anchors a cell: YOLOv5's objectness would pass for a class.
            if task == "seg" and transposed and grid_cells(*seen.size, rows.shape[1] // 3) is not None:
                raise unsupported("This YOLOv5 model", "masks")
            if not seen.is_stated:
                _refuse_wrong_values(head, name, rows, classes)
            arrangement = Arrangement(transposed=transposed, further=further)
            return Match((name, *others), arrangement, _has_signature(seen, rows, further), base == "yolov8")
    return None


def _refuse_wrong_values(head: Head, name: str, rows: Tensor, classes: Tensor) -> None:
    if head.startswith("yolov8") and has_high_classes_in_empty_rows(classes):
        raise Misfit(
            f"{name} has objectness before its classes, and wtk reads further columns only without that"
        )
    if head.endswith("obb") and (peak := float(rows[..., -1].abs().max())) > 15:
        raise Misfit(f"it gives an angle of {peak:.0f}, which seems to be in degrees. Return radians")


def _has_signature(seen: Seen, rows: Tensor, further: tuple[int, ...]) -> bool:
    """Read as plain boxes, its further columns would pass for classes."""
    if seen.source.keypoints == further:
        return True
    is_other = (
        is_unit_range(rows[..., -math.prod(further) :]) or column_order(rows) or find_roles(seen.outputs)
    )
    return rows.shape[1] > rows.shape[2] and not is_other


def _has_classes(columns: Tensor, base: Head) -> bool:
    if base == "yolov8":
        return columns.shape[2] > 0 and is_unit_range(columns)
    return columns.shape[2] == 2 and is_unit_range(columns[..., 0]) and are_labels(columns[..., 1])


def _keypoint_shapes(rows: Tensor, base: Head, source: Source) -> list[tuple[int, int]]:
    """The model's own word. Otherwise coordinates are the numbers that leave 0..1, and confidences do not."""
    if source.keypoints:
        return [source.keypoints]
    is_unit = ((rows >= 0) & (rows <= 1)).flatten(0, 1).all(0).tolist()
    classes = 2 if base == "boxes" else len(source.labels) or [*is_unit[4:], False].index(False)
    pattern = is_unit[4 + classes :]
    return [
        (len(pattern) // step, step)
        for step in (3, 2)
        if pattern and pattern == [False, False, True][:step] * (len(pattern) // step)
    ]


def _layout(head: Head) -> Layout:
    base, task = split_head(head)
    further, is_dense = _FURTHER[task], base == "yolov8"
    table = f"[batch, 4 + classes + {further}, N]" if is_dense else f"[batch, N, 6 + {further}]"
    return Layout(
        head,
        f"{table} with scores from 0 to 1{_BESIDES.get(task, '')}",
        functools.partial(_match, head),
        _DECODERS[task],
        "cxcywh" if is_dense or task == "obb" else "xyxy",
        must_be_named=True,
    )


LAYOUTS = list(map(_layout, TASK_HEADS))
