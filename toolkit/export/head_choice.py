"""Which head and layout fit a model's outputs, from their shapes and their values on the check images."""

import re

from torch import Tensor

from toolkit.errors import BadInput
from toolkit.export.heads import Reading
from toolkit.export.output_roles import (
    Outputs,
    Roles,
    ambiguous,
    contradicted,
    describe_outputs,
    find_roles,
    is_unit_range,
    look_like_logits,
    share,
    sum_to_1,
)
from toolkit.export.table_heads import read_table
from toolkit.export.task_heads import read_task, refuse_unnamed_task
from toolkit.package.literals import TASK_HEADS, Head
from toolkit.package.manifest import Layout
from toolkit.runtime.tasks import task_of
from toolkit.sources.source import Source, unsupported

_EXPECTS = {
    "yolov5": "[batch, N, 5 + classes]",
    "yolov8": "[batch, 4 + classes, N]",
    "yolox": "[batch, N, 5 + classes]",
    "detr": "logits [batch, N, classes + 1] and boxes [batch, N, 4]",
    "detr-sigmoid": "logits [batch, N, classes] and boxes [batch, N, 4]",
    "boxes": "[batch, N, 6]; or boxes [batch, N, 4] with scores and labels [batch, N], "
    "or with scores [batch, N, classes]",
}


def is_background(name: str) -> bool:
    return re.sub(r"[\W_]", "", name.lower()) in ("background", "bg", "noobject", "none", "na", "")


def choose_reading(outputs: Outputs, head: Head | None, source: Source, size: tuple[int, int]) -> Reading:
    """`head` is the one that was asked for. It is refused where the values clearly contradict it."""
    if head and source.head in TASK_HEADS and head != source.head:
        raise BadInput(
            f"The model's metadata says that it predicts {task_of(source.head).name}. "
            "Drop --head; the results have boxes too."
        )
    if head in TASK_HEADS:
        return read_task(outputs, head, source, size)
    roles, reading = find_roles(outputs), None
    if head is None:
        if roles and not (roles.class_scores or roles.labels):
            refuse_unnamed_task(outputs, source, size)
        for word, kind in (("mask", "masks"), ("keypoint", "keypoints")):
            if any(word in name.lower() for name in outputs):
                raise unsupported("The model", kind)
    if roles and roles.class_scores:
        reading = _class_scores(outputs, roles, head, source)
    elif roles and roles.labels and head in (None, "boxes"):
        reads = tuple(filter(None, (roles.boxes, roles.scores, roles.labels)))
        reading = Reading(
            "boxes",
            reads,
            Layout(logits=bool(roles.scores and look_like_logits(outputs[roles.scores])) or None),
        )
    elif roles and not roles.labels:
        reading = read_table(roles.boxes, outputs[roles.boxes].float(), head, source, size)
    if reading:
        return reading
    if head:
        raise BadInput(
            f"--head {head} expects {_EXPECTS[head]}, and the model gives {describe_outputs(outputs)}. "
            "Choose another --head, or --head raw to keep the outputs as they are."
        )
    raise BadInput(
        f"The model gives {describe_outputs(outputs)}, which wtk does not recognise as detections. "
        "Give --head and --model-output, or --head raw to keep the outputs as they are."
    )


def _class_scores(outputs: Outputs, roles: Roles, head: Head | None, source: Source) -> Reading | None:
    assert roles.class_scores
    scores, boxes = outputs[roles.class_scores].float(), outputs[roles.boxes].float()
    scores = scores.unsqueeze(2) if scores.ndim == 2 else scores
    columns = scores.shape[2]
    if head not in (None, "detr", "detr-sigmoid", "boxes") or (head == "detr" and columns == 1):
        return None
    if head and head == source.head:
        reads = roles.class_scores, roles.boxes
        return Reading(head, reads[::-1] if head == "boxes" else reads)
    are_logits = not is_unit_range(scores)
    # A softmax model scores an empty candidate high for the background; a sigmoid one low for everything.
    all_low = are_logits and share(scores.amax(2) < 0) > 0.9
    sums_to_1 = not are_logits and columns > 1 and sum_to_1(scores)
    may_be_softmax = columns > 1 and (sums_to_1 or are_logits)
    first, last = (may_be_softmax and _leads(scores, index) for index in (0, columns - 1))
    name = roles.class_scores
    if head is None:
        if are_logits and boxes.abs().max() <= 2 and not (first and not all_low):
            head = _detr_head(name, columns, source, all_low, last)
        else:
            head = "detr" if last and not all_low else "boxes"
    elif head == "detr" and not last and (all_low or not (are_logits or sums_to_1)):
        raise contradicted(
            head, f"no column of {name} is a background that takes the empty boxes", "detr-sigmoid"
        )
    elif head == "detr-sigmoid" and (first or last) and not all_low:
        raise contradicted(
            head,
            f"most boxes score highest for one class of {name}, a background",
            "detr" if last else "boxes",
        )
    if head != "boxes":
        return Reading(head, (name, roles.boxes), Layout(logits=None if are_logits else False))
    background = None if all_low else 0 if first else columns - 1 if last else None
    if are_logits and background is None and share(scores < 0) < 0.5:
        are_logits = False  # neither logits nor scores; the check of the scores says so
    return Reading(head, (roles.boxes, name), Layout(logits=are_logits or None, background=background))


def _leads(scores: Tensor, column: int) -> bool:
    """Whether a column is really ahead in most rows, and not just the first of equals."""
    top = scores.topk(2, dim=2).values
    return share((scores[..., column] == top[..., 0]) & (top[..., 0] > top[..., 1])) > 0.5


def _detr_head(name: str, columns: int, source: Source, all_low: bool, last_leads: bool) -> Head:
    if source.logits:
        return source.logits
    if source.labels:
        all_named = len(source.labels) == columns and not is_background(source.labels[-1])
        return "detr-sigmoid" if all_named else "detr"
    if all_low and last_leads:
        raise ambiguous(
            f"Nearly all of {name} is negative, and its last column is the highest", ["detr", "detr-sigmoid"]
        )
    return "detr-sigmoid" if all_low or columns == 1 else "detr"
