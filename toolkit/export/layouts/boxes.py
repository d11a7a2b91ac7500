"""Plain boxes, each with a score and a label, or with a score for each class."""

from collections.abc import Sequence

from torch import Tensor

from toolkit.export.layouts.class_scores import ClassScores, ClassScoresDecoder, find_class_scores
from toolkit.export.layouts.layout import Decoder, Layout, Match, Reading, Seen, Shape, Triple
from toolkit.export.layouts.roles import find_roles
from toolkit.export.layouts.tables import ORDERS, column_order, find_table
from toolkit.export.layouts.values import look_like_logits, share
from toolkit.package.manifest import Arrangement, Canvas
from toolkit.sources.source import Source


class _Labelled(Decoder):
    def __init__(self, reading: Reading, canvas: Canvas, shape: Shape) -> None:
        super().__init__(reading, canvas)
        self.count = shape[1 if reading.arrangement.transposed else 0]

    def split(self, *outputs: Tensor) -> Triple:
        table, *rest = outputs
        table = table.transpose(1, 2) if self.arrangement.transposed else table
        box, *_, score, label = self.arrangement.columns or range(6)
        columns = [table[..., index] for index in (score, label)[: 2 - len(rest)]]
        scores, labels = *columns, *(each.flatten(1) if each.ndim > 2 else each for each in rest)
        return table[..., box : box + 4], self.activated(scores), labels


def _decoder(reading: Reading, canvas: Canvas, shapes: Sequence[Shape], source: Source) -> Decoder:
    if len(shapes) == 2 and shapes[0][-1] == 4:
        return ClassScoresDecoder(reading, canvas, shapes, source)
    return _Labelled(reading, canvas, shapes[0])


def _match(seen: Seen) -> Match | None:
    if found := find_class_scores(seen):
        return _with_class_scores(found, seen)
    if roles := find_roles(seen.outputs):
        reads = tuple(filter(None, (roles.boxes, roles.scores, roles.labels)))
        has_logits = bool(roles.scores and look_like_logits(seen.outputs[roles.scores]))
        return Match(reads, Arrangement(logits=has_logits or None), has_signature=True, needs_nms=False)
    if (table := find_table(seen, 6)) is None or table.width != 6:
        return None
    order = column_order(table.rows)
    arrangement = Arrangement(transposed=table.lies_across, columns=None if order == ORDERS[0] else order)
    return Match((table.name,), arrangement, table.has_final_boxes, needs_nms=False)


def _with_class_scores(found: ClassScores, seen: Seen) -> Match:
    reads = found.boxes_name, found.name
    if seen.is_stated or seen.source.cut:
        are_logits = not seen.is_stated and found.are_logits and seen.source.background is None
        arrangement = Arrangement(logits=are_logits or None, background=seen.source.background)
        return Match(reads, arrangement, has_signature=True)
    # Numbers that are neither logits nor scores are left for the check of the scores to refuse.
    are_logits = found.are_logits and (found.background is not None or share(found.scores < 0) >= 0.5)
    has_signature = not (found.are_queries or found.background == found.columns - 1)
    return Match(reads, Arrangement(logits=are_logits or None, background=found.background), has_signature)


_EXPECTS = (
    "[batch, N, 6]; or boxes [batch, N, 4] with scores and labels [batch, N], "
    "or with scores [batch, N, classes]"
)
LAYOUTS = [Layout("boxes", _EXPECTS, _match, _decoder, "xyxy")]
