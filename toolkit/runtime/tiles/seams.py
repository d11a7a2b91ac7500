"""The pairs of boxes that touch and come from different tiles, without trying every pair.

A seam is what two tiles share. Each box is entered at every seam that it reaches, and the entries of a
seam's two sides are matched along its length.
"""

import numpy as np

from toolkit.images.tiling import Grid


def touching_across(
    grid: Grid, tiles: np.ndarray, boxes: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each pair of one class, the lower first. The whole picture counts as the last tile."""
    entered, others = _tiles_reached(grid, tiles, boxes)
    low, high = np.minimum(tiles[entered], others), np.maximum(tiles[entered], others)
    seams = np.unique(low * (grid.count + 1) + high, return_inverse=True)[1]
    kinds = np.unique(classes, return_inverse=True)[1]
    groups = np.unique(seams * len(boxes) + kinds[entered], return_inverse=True)[1]
    # A seam between tiles of one row runs down the picture, and any other across it.
    axis = (low // len(grid.lefts) == high // len(grid.lefts)).astype(np.intp)
    # Each group gets a stretch of one long line.
    offsets = groups * 4.0 * max(grid.width, grid.height)
    starts, ends = offsets + boxes[entered, axis], offsets + boxes[entered, axis + 2]
    near, far = np.flatnonzero(others == high), np.flatnonzero(others == low)
    pairs = _starting_within(starts, ends, near, far, True), _starting_within(starts, ends, far, near, False)
    first, second = np.sort(entered[np.hstack(pairs)], 0)
    touches = ((boxes[first, :2] < boxes[second, 2:]) & (boxes[second, :2] < boxes[first, 2:])).all(1)
    return first[touches], second[touches]


def _tiles_reached(grid: Grid, tiles: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each box's index, once for every other tile that it touches; and that tile."""
    down, across = grid.tile
    first_columns = np.searchsorted(grid.lefts + across, boxes[:, 0])
    first_rows = np.searchsorted(grid.tops + down, boxes[:, 1])
    entered, rows = _ranges(first_rows, np.searchsorted(grid.tops, boxes[:, 3], "right"))
    at, columns = _ranges(first_columns[entered], np.searchsorted(grid.lefts, boxes[entered, 2], "right"))
    entered = np.concatenate([entered[at], np.arange(len(boxes))])
    others = np.concatenate([rows[at] * len(grid.lefts) + columns, np.full(len(boxes), grid.count)])
    is_other = others != tiles[entered]
    return entered[is_other], others[is_other]


def _starting_within(
    starts: np.ndarray, ends: np.ndarray, outer: np.ndarray, inner: np.ndarray, takes_ties: bool
) -> np.ndarray:
    """`[2, n]`: each of the `outer` stretches with each of the `inner` ones that starts inside it."""
    inner = inner[np.argsort(starts[inner])]
    firsts = np.searchsorted(starts[inner], starts[outer], "left" if takes_ties else "right")
    at, places = _ranges(firsts, np.searchsorted(starts[inner], ends[outer]))
    return np.stack([outer[at], inner[places]])


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number of every range, after the index of its range."""
    counts = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]
