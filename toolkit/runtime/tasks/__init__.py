"""What a model predicts. A task's file says how that is unpacked, matched, scored, written and drawn."""

from collections.abc import Sequence

from PIL import Image

from toolkit.images.drawing import draw_figures
from toolkit.package.literals import Head, split_head
from toolkit.runtime.detections import Detections, label_name
from toolkit.runtime.tasks.keypoints import KeypointTask
from toolkit.runtime.tasks.masks import MaskTask
from toolkit.runtime.tasks.raw import RawTask
from toolkit.runtime.tasks.rotated import RotatedTask
from toolkit.runtime.tasks.task import Result, Task

_BOXES, _RAW = Task(), RawTask()
_BY_SUFFIX = {"seg": MaskTask(), "pose": KeypointTask(), "obb": RotatedTask()}


def task_of(head: Head) -> Task:
    return _RAW if head == "raw" else _BY_SUFFIX.get(split_head(head)[1], _BOXES)


def task_behind(result: Result) -> Task:
    if not isinstance(result, Detections):
        return _RAW
    return next((each for each in _BY_SUFFIX.values() if getattr(result, each.field) is not None), _BOXES)


def draw_detections(image: Image.Image, found: Detections, names: Sequence[str], scale: float = 1) -> None:
    task, labels = task_behind(found), found.labels.tolist()
    figures = (task.figure(found, index) for index in range(len(found)))
    captions = (
        f"{label_name(names, label)} {score:.2f}" for label, score in zip(labels, found.scores, strict=True)
    )
    draw_figures(image, figures, labels, captions, scale)
