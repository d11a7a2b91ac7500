"""Annotated boxes, whichever format they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Box:
    category: int
    xywh: tuple[float, ...]  # the top left corner and the size, in pixels
    crowd: bool = False


@dataclass(frozen=True)
class Annotations:
    path: Path
    boxes: Mapping[int, Sequence[Box]]  # by the image's place in the list; absent if nothing is known of it
    names: Mapping[int, str]  # by category; empty if the files do not say
    ids: Mapping[int, object] | None = None  # COCO's, by the image's place in the list
