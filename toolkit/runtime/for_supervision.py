"""Handing detections to supervision, whose trackers, zones and annotators take its own record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.errors import Unavailable
from toolkit.runtime.detections import Detections, label_name
from toolkit.runtime.tasks import task_behind


def converted(found: Detections, names: Sequence[str]) -> Any:
    try:
        import supervision
    except ImportError as error:
        raise Unavailable("to_supervision needs supervision. Install it: pip install supervision") from error
    data: dict[str, Any] = {
        "class_name": np.array([label_name(names, each) for each in found.labels.tolist()], str)
    }
    if found.rotated is not None:
        outlines = [task_behind(found).figure(found, index).corners for index in range(len(found))]
        data["xyxyxyxy"] = np.array(outlines, np.float32).reshape(-1, 4, 2)
    return supervision.Detections(
        xyxy=found.boxes.copy(),
        confidence=found.scores.copy(),
        class_id=found.labels.astype(int),
        mask=None if found.masks is None else np.asarray(found.masks),
        data=data,
    )
