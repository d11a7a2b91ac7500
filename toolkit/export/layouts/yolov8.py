"""YOLOv8, YOLOv9 and YOLO11: a box, and a score for each class."""

from toolkit.export.layouts.layout import Layout, Match, Misfit, Seen
from toolkit.export.layouts.tables import (
    OutputTable,
    TableDecoder,
    column_order,
    find_table,
    has_class_first,
    has_high_classes_in_empty_rows,
    rise_together,
)
from toolkit.package.manifest import Arrangement

_COCO_WIDTH = 84


def _match(seen: Seen) -> Match | None:
    classes = len(seen.source.labels)
    table = find_table(seen, 4 + classes if classes else None, usually_across=True)
    if table is None or table.width < 5:
        return None
    if not seen.is_stated:
        table.refuse_unless_dense()
        if table.width != 4 + classes:
            _refuse_objectness(table)
    arrangement = Arrangement(transposed=not table.lies_across, logits=table.has_logits or None)
    return Match((table.name,), arrangement, _has_signature(table, classes))


def _refuse_objectness(table: OutputTable) -> None:
    if has_high_classes_in_empty_rows(table.scores):
        raise Misfit(f"the last numbers in {table.name} are high even in empty rows, as with objectness")
    if rise_together(table.scores) and not table.lies_across:
        raise Misfit(f"where the fifth number in {table.name} is high, so is a later one, as with objectness")


def _has_signature(table: OutputTable, classes: int) -> bool:
    if column_order(table.rows):
        return False
    if table.width - classes in (4, 5) and classes:
        return table.width == 4 + classes
    # Few other models lie across.
    is_usual = table.lies_across and not rise_together(table.scores)
    return is_usual or table.width == _COCO_WIDTH or has_class_first(table.scores)


LAYOUTS = [Layout("yolov8", "[batch, 4 + classes, N]", _match, TableDecoder, "cxcywh")]
