"""Which outputs hold the boxes, the scores and the labels. Names and values decide, not order."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from toolkit.errors import BadInput
from toolkit.package.literals import Head
from toolkit.sources.boxes import are_labels

Outputs = Mapping[str, Tensor]

CONFIDENT = 0.25  # a score from which a box counts as found
UNUSED = -1  # the score with which some exporters mark an empty row
_BOXES, _SCORES, _LABELS = "box|dets", "score|conf|prob|logit", "label|class|cls"


@dataclass(frozen=True)
class Roles:
    boxes: str  # may hold the scores too, or be a YOLO's whole table
    class_scores: str | None = None  # [batch, N, classes]
    scores: str | None = None  # [batch, N]
    labels: str | None = None


def describe_outputs(outputs: Outputs) -> str:
    shapes = {name: ", ".join(["batch", *map(str, each.shape[1:])]) for name, each in outputs.items()}
    listed = [f"{name} [{shape}]" for name, shape in shapes.items()]
    return ", ".join(listed[:8]) + f" and {len(listed) - 8} more" * (len(listed) > 8)


def is_unit_range(values: Tensor) -> bool:
    return bool(((values >= -1e-3) & (values <= 1.001)).all())


def find_roles(outputs: Outputs) -> Roles | None:
    """Separate tensors if there are such, else the first that could be a table of detections."""
    return _separate(outputs) or next(map(Roles, tables(outputs)), None)


def tables(outputs: Outputs) -> list[str]:
    return [name for name, each in outputs.items() if each.ndim == 3 and max(each.shape[1:]) > 4]


def _separate(outputs: Outputs) -> Roles | None:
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
                raise BadInput(
                    f"The model gives {describe_outputs(outputs)}, "
                    "which looks like objectness beside class scores. "
                    "Make it return their product, or choose the boxes and one of them with --model-output."
                )
            return Roles(boxes, class_scores=_best(rest, f"{_SCORES}|{_LABELS}"))
        if quads and len(singles) == 1 and not labels:  # one class
            return Roles(quads[0], class_scores=singles[0])
        if quads and len(singles) > 1:
            raise BadInput(
                f"The model gives {describe_outputs(outputs)}, and none of them holds whole numbers for the "
                "labels. Return boxes, scores and labels, or give --head raw."
            )
    return None


def _best(names: list[str], pattern: str) -> str:
    """The first whose name fits, else the first.

    The final output's name is shorter than an auxiliary one's.
    """
    return min((name for name in names if re.search(pattern, name, re.I)), key=len, default=names[0])


def _box_output(outputs: Outputs, quads: list[str], must_choose: bool) -> str:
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
        raise BadInput(
            f"The model gives {describe_outputs(outputs)}, and either could be the boxes. "
            "Name them in a dict, as boxes and scores, or in the ONNX file's output names."
        )
    return min(quads, key=len)


def ambiguous(evidence: str, heads: Sequence[str]) -> BadInput:
    return BadInput(
        f"{evidence}, which is ambiguous. Say which: {' or '.join(f'--head {h}' for h in heads)}."
    )


def contradicted(head: Head, evidence: str, better: str) -> BadInput:
    return BadInput(f"--head {head} does not fit this model: {evidence}. Give --head {better}.")


def share(which: Tensor) -> float:
    return float(which.float().mean())


def sum_to_1(scores: Tensor) -> bool:
    return share((scores.sum(-1) - 1).abs() < 0.01) > 0.99


def look_like_logits(scores: Tensor) -> bool:
    return share((scores < 0) & (scores != UNUSED)) > 0.9
