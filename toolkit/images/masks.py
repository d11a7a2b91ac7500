"""One image's masks, which take an image's memory only when they are asked for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, SupportsIndex, overload

import numpy as np


class Region(NamedTuple):
    """The part of a mask that can hold anything."""

    left: int
    top: int
    pixels: np.ndarray  # bool [height, width]

    def within(self, other: "Region") -> np.ndarray:
        """Its pixels that lie inside the rectangle of `other`."""
        x, y = other.left - self.left, other.top - self.top
        height, width = other.pixels.shape
        return self.pixels[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]


class Masks:
    """`np.asarray(masks)` is bool `[n, height, width]`, and `masks[i]` is one of them."""

    dtype = np.dtype(bool)
    ndim = 3

    def __init__(
        self, height: int, width: int, regions: Sequence[Region], picks: np.ndarray | None = None
    ) -> None:
        """`regions` may work out each one as it is asked for."""
        self._regions, self._picks = regions, np.arange(len(regions)) if picks is None else picks
        self.shape = len(self._picks), height, width

    def __len__(self) -> int:
        return self.shape[0]

    def region(self, index: SupportsIndex) -> Region:
        """One mask inside its box, as left, top and pixels. That takes no more than the box's area."""
        return self._regions[int(self._picks[index])]

    @overload
    def __getitem__(self, key: int | np.integer) -> np.ndarray: ...

    @overload
    def __getitem__(self, key: slice | Sequence[int] | np.ndarray) -> "Masks": ...

    def __getitem__(self, key: int | np.integer | slice | Sequence[int] | np.ndarray) -> "np.ndarray | Masks":
        if isinstance(key, tuple):
            raise TypeError("Masks take one index. Write masks[i][y, x], or np.asarray(masks)[i, y, x].")
        picks = self._picks[key]
        chosen = Masks(*self.shape[1:], self._regions, np.atleast_1d(picks))
        return chosen if picks.ndim else np.asarray(chosen)[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        whole = np.zeros(self.shape, dtype or bool)
        for index, mask in enumerate(whole):
            left, top, pixels = self.region(index)
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return whole

    def __repr__(self) -> str:
        return "<{} masks of {}x{}>".format(*self.shape)


def trimmed(mask: np.ndarray) -> Region:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return Region(0, 0, np.zeros((0, 0), bool))
    return Region(int(columns[0]), int(rows[0]), mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])


def united(regions: Sequence[Region]) -> Region:
    regions = [each for each in regions if each.pixels.size] or regions
    left, top = min(each.left for each in regions), min(each.top for each in regions)
    width = max(each.left + each.pixels.shape[1] for each in regions) - left
    height = max(each.top + each.pixels.shape[0] for each in regions) - top
    whole = Region(left, top, np.zeros((height, width), bool))
    for each in regions:
        whole.within(each)[:] |= each.pixels
    return whole


def mask_iou(first: Region, second: Region) -> float:
    """1 if both are empty."""
    shared = np.count_nonzero(first.within(second) & second.within(first))
    union = np.count_nonzero(first.pixels) + np.count_nonzero(second.pixels) - shared
    return float(shared / union) if union else 1.0


def run_lengths(region: Region, height: int, width: int) -> list[int]:
    """As COCO counts them: down each column of the whole image in turn, starting with a run of zeros."""
    columns, rows = np.nonzero(np.diff(region.pixels.T, axis=1, prepend=False, append=False))
    changes, repeats = np.unique((columns + region.left) * height + rows + region.top, return_counts=True)
    # A run that ends a column and one that starts the next are the same run.
    changes = changes[(repeats == 1) & (changes < height * width)]
    return np.diff(changes, prepend=0, append=height * width).tolist()
