"""Where a large picture's tiles lie."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from operator import index
from typing import Any, NamedTuple

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.admission import MAX_SIDE
from toolkit.images.fitting import best_size, place
from toolkit.package.literals import Size
from toolkit.package.manifest import Canvas

OVERLAP, MOST_OVERLAP = 0.2, 0.75
LEAST_SIDE = 16
MOST_TILES = 50_000  # of one picture
MUCH_SHRUNK = 4  # times, from which wtk's commands suggest tiles
_TRIED_SCALES, _MOST_TRIED, _MOST_TILES_TRIED = (0.5, 1, 2, 4), 3, 1000

TileSize = int | tuple[int, int] | None  # as callers give it
Rectangle = tuple[int, int, int, int]  # left, top, right and bottom


class Tiling(NamedTuple):
    size: Size
    overlap: float = OVERLAP  # the least share of a tile that its neighbour sees too


def tile_options(tiling: Tiling | None) -> dict[str, Any]:
    """The same, as a call's keywords."""
    return {"tile": tiling.size, "overlap": tiling.overlap} if tiling else {}


def tiling_of(tile: Any, overlap: Any) -> Tiling | None:
    """From a caller's options."""
    if tile is None:
        if overlap != OVERLAP:
            raise BadInput("overlap is for tiles. Give tile too, or drop it.")
        return None
    try:
        height, width = map(index, tile if isinstance(tile, tuple | list) else (tile, tile))
    except (TypeError, ValueError):
        height = width = 0
    if not LEAST_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise BadInput(
            f"tile is {tile!r}. Use a side or (height, width), in whole pixels from {LEAST_SIDE} to "
            f"{MAX_SIDE:,}."
        )
    return Tiling((height, width), checked_overlap("overlap", overlap))


def checked_overlap(name: str, overlap: Any) -> float:
    if not (isinstance(overlap, Real) and 0 <= float(overlap) <= MOST_OVERLAP):
        raise BadInput(f"{name} is {overlap!r}. Use a share of the tile from 0 to {MOST_OVERLAP}.")
    return float(overlap)


@dataclass(frozen=True, eq=False)
class Grid:
    """The tiles of a picture of `width` by `height`. All have one size."""

    width: int
    height: int
    tile: Size
    lefts: np.ndarray
    tops: np.ndarray

    @property
    def count(self) -> int:
        return len(self.lefts) * len(self.tops)

    @functools.cached_property
    def rectangles(self) -> list[Rectangle]:
        """The tiles row by row, and then the whole picture."""
        (down, across), lefts, tops = self.tile, self.lefts.tolist(), self.tops.tolist()
        tiles = [(left, top, left + across, top + down) for top in tops for left in lefts]
        return [*tiles, (0, 0, self.width, self.height)]

    @functools.cached_property
    def corners(self) -> np.ndarray:
        """The same, as boxes."""
        return np.array(self.rectangles, np.float32)


@functools.lru_cache(64)
def grid_of(width: int, height: int, tiling: Tiling) -> Grid:
    down, across = min(tiling.size[0], height), min(tiling.size[1], width)
    lefts, tops = _starts(width, across, tiling.overlap), _starts(height, down, tiling.overlap)
    return Grid(width, height, (down, across), lefts, tops)


def _starts(side: int, tile: int, overlap: float) -> np.ndarray:
    """The fewest that overlap enough. Spread evenly, they cut fewer objects than with one pushed inwards."""
    steps = math.ceil((side - tile) / (tile - int(tile * overlap)))
    return np.linspace(0, side - tile, steps + 1).round().astype(int)


def shrinking(width: int, height: int, canvases: Sequence[Canvas], tile: Size | None = None) -> float:
    """How many times smaller the model sees a picture, or each of its tiles."""
    if tile:
        height, width = min(height, tile[0]), min(width, tile[1])
    placement = place(width, height, canvases[best_size(width, height, [each.size for each in canvases])])
    return 1 / min(placement.scale_x, placement.scale_y)


def sizes_to_try(width: int, height: int, inputs: Sequence[Size], overlap: float) -> list[Size]:
    """Multiples of the input size that cut such a picture into a sensible number of tiles."""
    down, across = inputs[best_size(width, height, inputs)]
    tiles = [(round(down * scale), round(across * scale)) for scale in _TRIED_SCALES]
    counts = {
        each: grid_of(width, height, Tiling(each, overlap)).count for each in tiles if min(each) >= LEAST_SIDE
    }
    return [each for each, count in counts.items() if 1 < count <= _MOST_TILES_TRIED][:_MOST_TRIED]
