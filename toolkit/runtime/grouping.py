"""Batches of one input size, from images of any shape."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from toolkit.images.fitting import Placement
from toolkit.runtime.gpu.pixels import Pixels
from toolkit.runtime.preparing import Prepared


class Group(NamedTuple):
    places: list[int]  # among the images, which results must return to
    inputs: list[Pixels]
    placements: list[Placement | None]
    variant: int


def by_size(prepared: Iterable[Prepared], most: int) -> Iterator[Group]:
    """Each batch as soon as it is full, and then the rest, oldest first."""
    waiting: dict[int, Group] = {}
    for place, (pixels, placement, variant) in enumerate(prepared):
        group = waiting.get(variant) or waiting.setdefault(variant, Group([], [], [], variant))
        group.places.append(place)
        group.inputs.append(pixels)
        group.placements.append(placement)
        if len(group.places) == most:
            yield waiting.pop(variant)
    yield from waiting.values()
