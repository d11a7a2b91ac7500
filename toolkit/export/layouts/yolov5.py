"""YOLOv5 and YOLOv7: a box, objectness, and a score for each class."""

from torch import Tensor

from toolkit.export.layouts.layout import Layout, Match, Misfit, Seen
from toolkit.export.layouts.tables import (
    OutputTable,
    TableDecoder,
    column_order,
    find_table,
    has_class_first,
    has_high_classes_in_empty_rows,
    high_firsts,
    rise_together,
)
from toolkit.export.layouts.values import CONFIDENT, grid_cells
from toolkit.package.manifest import Arrangement

EXPECTS = "[batch, N, 5 + classes]"
_COCO_WIDTH = 85


class ObjectnessDecoder(TableDecoder):
    usually_across = False
    first_class = 5

    def weighed(self, scores: Tensor, table: Tensor) -> Tensor:
        objectness = self.activated(table.select(self.axis, 4))
        return objectness if self.arrangement.untrained_class else scores * objectness


def table_with_objectness(seen: Seen, allows_offsets: bool = False) -> OutputTable | None:
    classes = len(seen.source.labels)
    table = find_table(seen, 5 + classes if classes else None)
    if table is None or table.width < 6:
        return None
    if not seen.is_stated:
        table.refuse_unless_dense(allows_offsets)
        alone, both = high_firsts(table.scores)
        if alone and not both and has_class_first(table.scores) and table.width != 5 + classes:
            raise Misfit(
                f"where the fifth number in {table.name} is high, no later one is, so it is not objectness"
            )
    return table


def _match(seen: Seen) -> Match | None:
    if (table := table_with_objectness(seen)) is None:
        return None
    # With one class, training leaves its column alone, and YOLOv7's own NMS ignores it. YOLOv5's is near 1.
    low, high = map(float, table.scores[..., 1].aminmax())
    is_untrained = table.width == 6 and 0.1 < low <= high < min(0.9, low + 0.2)
    arrangement = Arrangement(
        transposed=table.lies_across, logits=table.has_logits or None, untrained_class=is_untrained
    )
    return Match((table.name,), arrangement, _has_signature(table, len(seen.source.labels)))


def _has_signature(table: OutputTable, classes: int) -> bool:
    scores = table.scores
    if table.has_final_boxes or (column_order(table.rows) and classes != 1):
        return False
    # A YOLOX that decodes its own boxes looks the same. It sees nothing in the pixels that YOLOv5 takes.
    if grid_cells(*table.size, table.count) is not None and not (table.rows[..., 4] > CONFIDENT).any():
        return False
    if table.width - classes in (4, 5) and classes:
        return table.width == 5 + classes
    if has_high_classes_in_empty_rows(scores) or (rise_together(scores) and not table.lies_across):
        return True
    has_three_anchors = table.count % 3 == 0 and grid_cells(*table.size, table.count // 3) is not None
    is_usual = table.width == _COCO_WIDTH or (has_three_anchors and table.width != _COCO_WIDTH - 1)
    return is_usual and (rise_together(scores) or not (table.lies_across or has_class_first(scores)))


LAYOUTS = [Layout("yolov5", EXPECTS, _match, ObjectnessDecoder, "cxcywh")]
