"""DETR and its heirs: logits and a box for each query, with a softmax and a background, or with sigmoids."""

import re

from toolkit.export.layouts.class_scores import ClassScores, ClassScoresDecoder, find_class_scores
from toolkit.export.layouts.layout import Layout, Match, Misfit, Seen, UsualInput
from toolkit.export.layouts.values import sum_to_1
from toolkit.package.literals import Head
from toolkit.package.manifest import Arrangement
from toolkit.sources.source import Source


def is_background(name: str) -> bool:
    return re.sub(r"[\W_]", "", name.lower()) in ("background", "bg", "noobject", "none", "na", "")


def _known_kind(source: Source, columns: int) -> Head | None:
    """By the model's family, or by whether every column has a class's name."""
    if source.logits or not source.labels:
        return source.logits
    return (
        "detr-sigmoid" if len(source.labels) == columns and not is_background(source.labels[-1]) else "detr"
    )


def _matched(found: ClassScores, seen: Seen, has_signature: bool) -> Match:
    arrangement = Arrangement(logits=None if found.are_logits or seen.is_stated else False)
    return Match(
        (found.name, found.boxes_name), arrangement, has_signature and not seen.source.cut, needs_nms=False
    )


def _match_softmax(seen: Seen) -> Match | None:
    if (found := find_class_scores(seen)) is None or found.columns == 1:
        return None
    last = found.columns - 1
    may_be_softmax = not found.are_all_low and (found.are_logits or sum_to_1(found.scores))
    if not (seen.is_stated or found.leads(last) or may_be_softmax):
        raise Misfit(f"no column of {found.name} is a background that takes the empty boxes")
    is_softmax = _known_kind(seen.source, found.columns) in (None, "detr")
    return _matched(found, seen, is_softmax if found.are_queries else found.background == last)


def _match_sigmoid(seen: Seen) -> Match | None:
    if (found := find_class_scores(seen)) is None:
        return None
    if not seen.is_stated and found.background is not None:
        raise Misfit(f"most boxes score highest for one class of {found.name}, a background")
    kind = _known_kind(seen.source, found.columns)
    is_sigmoid = kind == "detr-sigmoid" if kind else found.are_all_low or found.columns == 1
    return _matched(found, seen, found.are_queries and is_sigmoid)


_EXPECTS, _FEED = "logits [batch, N, {}] and boxes [batch, N, 4]", UsualInput("stretch")
LAYOUTS = [
    Layout("detr", _EXPECTS.format("classes + 1"), _match_softmax, ClassScoresDecoder, "cxcywhn", feed=_FEED),
    Layout(
        "detr-sigmoid", _EXPECTS.format("classes"), _match_sigmoid, ClassScoresDecoder, "cxcywhn", feed=_FEED
    ),
]
