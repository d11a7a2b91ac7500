"""Which outputs hold the boxes, the scores and the labels. Names and values decide, not order."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from toolkit.export.layouts.layout import Misfit, NamedOutputs
from toolkit.export.layouts.values import is_unit_range, share, sum_to_1
from toolkit.sources.boxes import are_labels
from toolkit.sources.source import CANVAS_BOXES

_BOXES, _SCORES, _LABELS = "box|dets", "score|conf|prob|logit", "label|class|cls"


@dataclass(frozen=True)
class Roles:
    boxes: str  # may hold the scores too
    class_scores: str | None = None  # [batch, N, classes]
    scores: str | None = None  # [batch, N]
    labels: str | None = None


def tables(outputs: NamedOutputs) -> list[str]:
    return [name for name, each in outputs.items() if each.ndim == 3 and max(each.shape[1:]) > 4]


def find_roles(outputs: NamedOutputs) -> Roles | None:
    """None unless the boxes are a tensor apart from their scores or their labels."""

    outputs = {name: each for name, each in outputs.items() if name != CANVAS_BOXES}

    def with_shape(*shapes: tuple[int, ...]) -> list[str]:
        return [name for name, each in outputs.items() if each.shape[1:] in shapes]

    def is_label(name: str) -> bool:
        return are_labels(outputs[name].float())

    counts = dict.fromkeys(each.shape[1] for each in outputs.values() if each.ndim > 2)
    for count in counts:
        quads, singles = with_shape((count, 4), (count, 1, 4)), with_shape((count,), (count, 1))
        wide = [name for name, each in outputs.items() if each.ndim == 3 and each.shape[1] == count]
        # An integer type is surer than whole values, which scores of 0 have too.
        labels = [name for name in singles if not outputs[name].is_floating_point()]
        labels = labels or [name for name in singles if is_label(name) and not re.search(_SCORES, name, re.I)]
        if not quads and labels and (scored := with_shape((count, 5))):
            return Roles(_best(scored, _BOXES), labels=_best(labels, _LABELS))
        if quads and labels and len(singles) > 1:
            label = _best(labels, _LABELS)
            scores = [name for name in singles if name != label]
            return Roles(_best(quads, _BOXES), scores=_best(scores, _SCORES), labels=label)
        if quads and len({*wide, *quads}) > 1:
            boxes = _box_output(outputs, quads, len({*wide, *quads}) == len(quads))
            rest = [name for name in wide if name != boxes]
            rest = [name for name in rest if not re.search(_BOXES, name, re.I)] or rest
            widths = [outputs[name].shape[2] for name in rest]
            if 1 in widths and max(widths) > 1:
                raise Misfit(
                    "that looks like objectness beside class scores. "
                    "Make it return their product, or choose the boxes and one of them with --model-output"
                )
            return Roles(boxes, class_scores=_best(rest, f"{_SCORES}|{_LABELS}"))
        if quads and len(singles) == 1 and not labels:  # one class
            return Roles(quads[0], class_scores=singles[0])
        if quads and len(singles) > 1:
            raise Misfit("none of them holds whole numbers for the labels. Return boxes, scores and labels")
    return None


def _best(names: list[str], pattern: str) -> str:
    """The first whose name fits, else the first.

    The final output's name is shorter than an auxiliary one's.
    """
    return min((name for name in names if re.search(pattern, name, re.I)), key=len, default=names[0])


def _box_output(outputs: NamedOutputs, quads: list[str], must_choose: bool) -> str:
    """With four classes, or three and a background, the scores have the boxes' shape."""
    tests: list[Callable[[str], object]] = [
        lambda name: re.search(_BOXES, name, re.I),
        lambda name: not re.search(f"{_SCORES}|{_LABELS}", name, re.I),
        lambda name: share(outputs[name] < 0) < 0.2,  # logits are often negative
        lambda name: not sum_to_1(outputs[name]),
        lambda name: not is_unit_range(outputs[name]),
    ]
    for test in tests:
        quads = list(filter(test, quads)) or quads
    if len(quads) > 1 and must_choose and not re.search(_BOXES, quads[0], re.I):
        raise Misfit(
            "either could be the boxes. Name them in a dict, as boxes and scores, "
            "or in the ONNX file's outputs"
        )
    return min(quads, key=len)
