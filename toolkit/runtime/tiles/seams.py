"""The pairs of boxes that touch and come from different tiles, without trying every pair.

A seam is what two tiles share. Each box is entered at every seam that it reaches, and the entries of a
seam's two sides are matched along its length.
"""

from typing import Literal

import numpy as np

from toolkit.images.tiling import Grid

_STRETCH = 1 << 18  # more than a picture's side, with room for boxes that reach beyond it
_KINDS = 1 << 12  # further classes share a stretch with these, so that places stay within int64


def touching_across(
    grid: Grid, tiles: np.ndarray, boxes: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each pair of one class, the lower first, for `boxes` of `[4, n]`.

    The whole picture counts as the last tile.
    """
    entered, others = _tiles_reached(grid, tiles, boxes, classes)
    low, high = np.minimum(tiles[entered], others), np.maximum(tiles[entered], others)
    # Each seam and class gets a stretch of one long line.
    offsets = ((low * (grid.count + 1) + high) * _KINDS + classes[entered] % _KINDS) * _STRETCH
    # A seam between tiles of one row runs down the picture, and any other across it.
    axis = (low // len(grid.lefts) == high // len(grid.lefts)).astype(np.intp)
    starts = offsets + np.floor(boxes[axis, entered]).astype(np.int64)
    ends = offsets + np.ceil(boxes[axis + 2, entered]).astype(np.int64)
    order = np.argsort(starts)
    is_near = (others == high)[order]
    near, far = order[is_near], order[~is_near]
    pairs = (
        _starting_within(starts, ends, near, far, "left"),
        _starting_within(starts, ends, far, near, "right"),
    )
    one, other = (entered[np.concatenate(side)] for side in zip(*pairs, strict=True))
    a, b = boxes.take(one, 1), boxes.take(other, 1)
    touches = (a[:2] < b[2:]).all(0) & (b[:2] < a[2:]).all(0) & (classes[one] == classes[other])
    return np.minimum(one, other)[touches], np.maximum(one, other)[touches]


def _tiles_reached(
    grid: Grid, tiles: np.ndarray, boxes: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's index, once for every other tile that it touches; and that tile."""
    down, across = grid.tile
    left, top, right, bottom = boxes[0], boxes[1], boxes[2], boxes[3]
    entered, rows = _ranges(np.searchsorted(grid.tops + down, top), np.searchsorted(grid.tops, bottom))
    first_columns = np.searchsorted(grid.lefts + across, left)
    last_columns = np.searchsorted(grid.lefts, right)
    at, columns = _ranges(first_columns[entered], last_columns[entered])
    in_whole = np.flatnonzero(np.isin(classes, classes[tiles == grid.count]))
    entered = np.concatenate([entered[at], in_whole])
    others = np.concatenate([rows[at] * len(grid.lefts) + columns, np.full(len(in_whole), grid.count)])
    is_other = others != tiles[entered]
    return entered[is_other], others[is_other]


def _starting_within(
    starts: np.ndarray, ends: np.ndarray, outer: np.ndarray, inner: np.ndarray, side: Literal["left", "right"]
) -> tuple[np.ndarray, np.ndarray]:
    """Each `outer` entry with each `inner` one that starts inside it. With "left", also at its very start."""
    rising = starts[inner]
    at, places = _ranges(np.searchsorted(rising, starts[outer], side), np.searchsorted(rising, ends[outer]))
    return outer[at], inner[places]


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number of every range, after the index of its range."""
    counts = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]
