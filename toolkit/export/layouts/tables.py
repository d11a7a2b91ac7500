"""What the layouts with one tensor share: a row or a column of numbers for each candidate."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from toolkit.export.layouts.layout import Decoder, Misfit, Reading, Seen, Shape, Triple
from toolkit.export.layouts.roles import find_roles, tables
from toolkit.export.layouts.values import (
    CONFIDENT,
    UNUSED,
    grid_cells,
    is_unit_range,
    look_like_logits,
    share,
)
from toolkit.package.literals import Size
from toolkit.package.manifest import Canvas
from toolkit.sources.boxes import are_labels, best_class
from toolkit.sources.source import Source

# Where the box, the score and the label lie in rows of six. PaddleDetection puts the label first.
ORDERS = ((0, 1, 2, 3, 4, 5), (0, 1, 2, 3, 5, 4), (2, 3, 4, 5, 1, 0))


@dataclass(frozen=True)
class OutputTable:
    name: str
    rows: Tensor  # [batch, candidates, numbers]
    lies_across: bool  # each candidate is a column of the model's own tensor, as in YOLOv8
    size: Size

    @property
    def count(self) -> int:
        return self.rows.shape[1]

    @property
    def width(self) -> int:
        return self.rows.shape[2]

    @functools.cached_property
    def has_logits(self) -> bool:
        return look_like_logits(self.rows[..., 4:])

    @functools.cached_property
    def scores(self) -> Tensor:
        return self.rows[..., 4:].sigmoid() if self.has_logits else self.rows[..., 4:]

    @property
    def has_final_boxes(self) -> bool:
        """A last column that is always 1 may be a label, or the score of a model's one class."""
        return column_order(self.rows) is not None and not bool((self.rows[..., 5] == 1).all())

    @property
    def may_have_offsets(self) -> bool:
        """YOLOX gives a row for each grid cell, with an offset in cells and the logarithm of a size."""
        is_small = self.rows[..., :2].abs().max() < max(self.size) / 4 and self.rows[..., 2:4].max() < 10
        return bool(is_small) and grid_cells(*self.size, self.count) is not None

    @property
    def has_offsets(self) -> bool:
        is_beyond_unit = self.rows[..., :4].min() < -0.5 or self.rows[..., :4].max() > 2
        return self.may_have_offsets and bool(is_beyond_unit) and not has_class_first(self.scores)

    def refuse_unless_dense(self, allows_offsets: bool = False) -> None:
        if column_order(self.rows) and not is_unit_range(self.rows[..., 4:]):
            raise Misfit(f"one of the six numbers in each row of {self.name} is a label")
        if not allows_offsets and self.width > 5 and self.has_offsets:
            raise Misfit(f"the boxes in {self.name} are offsets from grid cells")


def find_table(seen: Seen, width: int | None, usually_across: bool = False) -> OutputTable | None:
    """The first output that could be one, unless the boxes come apart from their scores.

    `width` is the numbers that a candidate should have, if that is known.
    """
    if find_roles(seen.outputs) or not (names := tables(seen.outputs)):
        return None
    table = seen.outputs[name := names[0]].float()
    across = _lies_across(table, width, usually_across)
    axis = 1 if across else 2
    alike = [other for other in names[1:] if seen.outputs[other].shape[axis] == table.shape[axis]]
    if alike and not seen.is_stated:
        raise Misfit(f"{name} and {alike[0]} have the same form, and nothing says which holds the result")
    return OutputTable(name, table.transpose(1, 2) if across else table, across, seen.size)


def _lies_across(table: Tensor, due: int | None, usually: bool) -> bool:
    _, height, width = table.shape
    if (height == due) != (width == due):
        return height == due
    if min(height, width) < 5:
        return height > width
    across, down = is_unit_range(table[:, 4:]), is_unit_range(table[..., 4:])
    if across != down and width != 6 and max(height, width) < 4 * min(height, width):
        return across
    return usually if height == width else height < width and width != 6


def column_order(rows: Tensor) -> tuple[int, ...] | None:
    """Where the box, the score and the label lie, if these are rows of finished boxes."""
    return next((order for order in ORDERS if _has_labels(rows, order)), None) if rows.shape[2] == 6 else None


def _has_labels(rows: Tensor, order: Sequence[int]) -> bool:
    scores, labels = rows[..., order[4]], rows[..., order[5]]
    is_usual = order == ORDERS[0]
    return (
        are_labels(labels)
        and is_unit_range(scores[scores != UNUSED])
        and (is_usual or not are_labels(scores))
    )


# Whether the first of `scores` is objectness, as in YOLOv5, or a class, as in YOLOv8.


def has_high_classes_in_empty_rows(scores: Tensor) -> bool:
    """Behind objectness, nothing teaches the classes to be low where there is no object."""
    if scores.shape[2] < 2:
        return False
    first, later = scores[..., 0], scores[..., 1:]
    # Many classes' small scores add up too, but then the first is one like the rest.
    return share(first == 1) > 0.9 or share((later.sum(2) > 0.2) & (first < 0.1 * later.amax(2))) > 0.5


def rise_together(scores: Tensor) -> bool:
    """The first is high in just those rows where a later one is. Two classes hardly do so every time."""
    if scores.shape[2] < 2:
        return False
    first, later = scores[..., 0] > CONFIDENT, scores[..., 1:].amax(2) > CONFIDENT
    return bool(first.any() and (first == later).all())


def high_firsts(scores: Tensor) -> tuple[int, int]:
    """In how many rows the first is high with no later one, and in how many with one."""
    first, later = scores[..., 0] > CONFIDENT, scores[..., 1:].amax(2)
    return int((first & (later < 0.05)).sum()), int((first & (later > CONFIDENT)).sum())


def has_class_first(scores: Tensor) -> bool:
    """Where a row is high, mostly the first alone is, or only later ones are."""
    if scores.shape[2] < 2:
        return True
    if has_high_classes_in_empty_rows(scores):
        return False
    (alone, both), later = high_firsts(scores), scores[..., 1:].amax(2)
    if alone or both:
        return alone >= both
    is_found = later > CONFIDENT
    return bool(is_found.any() and (scores[..., 0][is_found] < 0.05).all()) and share(later > 0.05) < 0.1


class TableDecoder(Decoder):
    """The box, then the class scores."""

    usually_across = True
    first_class = 4

    def __init__(self, reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> None:
        super().__init__(reading, canvas)
        self.axis = 1 if self.usually_across != reading.arrangement.transposed else 2
        self.count, self.classes = shapes[0][2 - self.axis], shapes[0][self.axis - 1] - self.first_class

    def part(self, table: Tensor, start: int | None, stop: int | None) -> Tensor:
        return table[:, start:stop] if self.axis == 1 else table[..., start:stop]

    def split(self, *outputs: Tensor) -> Triple:
        (table,) = outputs
        scores, labels = best_class(self.part(table, self.first_class, None), self.axis)
        scores, boxes = self.weighed(self.activated(scores), table), self.part(table, None, 4)
        return boxes.transpose(1, 2) if self.axis == 1 else boxes, scores, labels

    def weighed(self, scores: Tensor, table: Tensor) -> Tensor:
        return scores
