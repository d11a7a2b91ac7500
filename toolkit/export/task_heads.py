"""How the rows of a model with masks, keypoints or rotated boxes divide into classes and the rest."""

import math
from itertools import product

from torch import Tensor

from toolkit.errors import BadInput
from toolkit.export.heads import Reading, grid_cells
from toolkit.export.output_roles import Outputs, describe_outputs, is_unit_range, tables
from toolkit.export.table_heads import column_order
from toolkit.package.literals import TASK_HEADS, Head, Size, split_head
from toolkit.package.manifest import Layout
from toolkit.runtime.tasks import task_of
from toolkit.sources.boxes import are_labels
from toolkit.sources.source import Source, unsupported

_FURTHER = {"seg": "M", "pose": "keypoints x 3", "obb": "1"}


def read_task(outputs: Outputs, head: Head, source: Source, size: Size) -> Reading:
    if found := _fitting(outputs, head, source, size):
        reading, rows = found
        if head.endswith("obb") and head != source.head and (peak := float(rows[..., -1].abs().max())) > 15:
            raise BadInput(
                f"The model gives an angle of {peak:.0f}, which seems to be in degrees. Return radians."
            )
        return reading
    base, task = split_head(head)
    further = _FURTHER[task]
    expected = f"[batch, 4 + classes + {further}, N]" if base == "yolov8" else f"[batch, N, 6 + {further}]"
    expected += " and prototypes [batch, M, height, width]" * (task == "seg")
    hint = " For other keypoints, give the model a kpt_shape attribute, such as (17, 2)." * (task == "pose")
    raise BadInput(
        f"--head {head} expects {expected}, with scores from 0 to 1. "
        f"The model gives {describe_outputs(outputs)}. "
        f"Choose another --head, or --head raw to keep the outputs as they are.{hint}"
    )


def _fitting(outputs: Outputs, head: Head, source: Source, size: Size) -> tuple[Reading, Tensor] | None:
    """With the table as `[batch, N, numbers]`."""
    base, task = split_head(head)
    for name, transposed in product(tables(outputs), (False, True)):
        table = outputs[name].float()
        rows = table.transpose(1, 2) if (base == "yolov8") != transposed else table
        options: list[tuple[tuple[str, ...], tuple[int, ...]]] = [((), (1,))]
        if task == "seg":
            options = [((other,), (each.shape[1],)) for other, each in outputs.items() if each.ndim == 4]
        elif task == "pose":
            options = [((), shape) for shape in _keypoint_shapes(rows, base, source)]
        for others, further in options:
            if _has_classes(rows[..., 4 : max(4, rows.shape[2] - math.prod(further))], base):
                # Three anchors a cell: YOLOv5's objectness would pass for a class.
                if task == "seg" and transposed and grid_cells(*size, rows.shape[1] // 3) is not None:
                    raise unsupported("This YOLOv5 model", "masks")
                return Reading(head, (name, *others), Layout(transposed=transposed, further=further)), rows
    return None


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


def refuse_unnamed_task(outputs: Outputs, source: Source, size: Size) -> None:
    """For a model that says nothing of itself. Read as boxes, its further columns would pass for classes."""
    fits = [found for head in TASK_HEADS if (found := _fitting(outputs, head, source, size))]
    # A label of 0 or 1 passes for a class score, so the way that the table lies decides.
    for reading, rows in sorted(fits, key=lambda each: each[0].layout.transposed):
        is_class = is_unit_range(rows[..., -math.prod(reading.layout.further) :])
        is_declared = source.keypoints == reading.layout.further
        if is_declared or (rows.shape[1] > rows.shape[2] and not (is_class or column_order(rows))):
            raise BadInput(
                f"The model gives {describe_outputs(outputs)}, "
                f"which looks like {task_of(reading.head).name}. "
                f"Give --head {reading.head} if that is so, or --head raw to keep the outputs as they are."
            )
