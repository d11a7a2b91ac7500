"""`--head auto`, where a model's metadata does not say."""

import re

from toolkit.errors import BadInput
from toolkit.export.heads import Outputs, describe_outputs, named
from toolkit.package.literals import Head
from toolkit.sources.boxes import are_labels
from toolkit.sources.source import Source, unsupported


def is_background(name: str) -> bool:
    return re.sub(r"[\W_]", "", name.lower()) in ("background", "bg", "noobject", "none", "na", "")


def guess_head(outputs: Outputs, source: Source) -> Head:
    """The head that the names and shapes point to."""
    for word, kind in (("mask", "masks"), ("keypoint", "keypoints")):
        if any(word in name.lower() for name in outputs):
            raise unsupported("The model", kind)
    if reads := named(outputs, "logits", "boxes"):
        if source.logits:
            return source.logits
        if source.labels:
            all_named = len(source.labels) == outputs[reads[0]].shape[-1]
            return "detr-sigmoid" if all_named and not is_background(source.labels[-1]) else "detr"
    fitting = _fitting_heads(outputs, len(source.labels))
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        choice = " or ".join(f"--head {head}" for head in fitting)
        raise BadInput(
            f"The model gives {describe_outputs(outputs)}, which is ambiguous. Say which: {choice}."
        )
    raise BadInput(
        f"The model gives {describe_outputs(outputs)}, which wtk does not recognise as detections. "
        "Give --head yolov5, yolov8, detr or boxes, or --head raw to keep the outputs as they are."
    )


def _fitting_heads(outputs: Outputs, classes: int) -> list[Head]:
    if reads := named(outputs, "logits", "boxes"):
        # A softmax model scores an empty query high for the background; a sigmoid one low for everything.
        mostly_negative = (outputs[reads[0]].amax(dim=-1) < 0).float().mean() > 0.9
        if outputs[reads[0]].shape[-1] == 1:
            return ["detr-sigmoid"]
        return ["detr", "detr-sigmoid"] if mostly_negative else ["detr"]
    if named(outputs, "boxes", "scores"):
        return ["boxes"]
    first, *rest = outputs.values()
    if first.ndim != 3:
        return []
    _, rows, columns = first.shape
    if columns == 4 and [tensor.ndim for tensor in rest] == [2, 2]:
        return ["boxes"]
    if rest and rest[0].ndim == 3 and rest[0].shape[1] == rows and 4 in (columns, rest[0].shape[2]):
        return ["detr", "boxes"]
    fits: dict[Head, bool] = {
        "yolov5": columns == classes + 5 if classes else columns > 5 and 2 * rows > columns,
        "yolov8": rows == classes + 4 if classes else rows > 4 and 2 * columns > rows,
        "boxes": columns == 6 and are_labels(first[..., 5]),  # or one class's score, for yolov5
    }
    if not classes and columns == 84 != rows:
        fits["yolov5"] = False  # far more likely 80 classes without objectness than 79 with it
    if fits["boxes"] and first[..., 5].max() > 1:
        return ["boxes"]
    return [head for head, fit in fits.items() if fit]
