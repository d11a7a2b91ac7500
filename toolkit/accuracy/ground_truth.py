"""Annotated boxes, whichever format they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Box:
    category: int
    xywh: tuple[float, ...]  # the top left corner and the size, in pixels
    crowd: bool = False
    # Its outline, keypoints or area, by COCO's keys. The task that needs them checks them.
    further: Mapping[str, Any] = field(default_factory=dict, repr=False)
    is_difficult: bool = field(default=False, repr=False)  # VOC's: it counts neither found nor missed


@dataclass(frozen=True)
class Annotations:
    path: Path
    boxes: Mapping[int, Sequence[Box]]  # by the image's place in the list; absent if nothing is known of it
    names: Mapping[int, str]  # by category; empty if the files do not say
    ids: Mapping[int, object] | None = None  # COCO's, by the image's place in the list
    sizes: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # the width and height, by place
    sigmas: tuple[float, ...] = ()  # for OKS, where the files give them

    @property
    def objects(self) -> list[Box]:
        return [box for boxes in self.boxes.values() for box in boxes]
