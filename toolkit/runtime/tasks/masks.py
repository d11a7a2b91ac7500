"""Masks: each is where a weighted sum of the image's prototypes is above 0, inside its box."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from toolkit.images.drawing import Figure
from toolkit.images.fitting import Placement
from toolkit.images.masks import Masks, Region, mask_iou, run_lengths, united
from toolkit.package.manifest import Manifest, TensorSpec, Variant
from toolkit.runtime.detections import Detections
from toolkit.runtime.gpu.buffers import Resident
from toolkit.runtime.gpu.cuda import Stream
from toolkit.runtime.gpu.prototypes import MOST_CHANNELS, Weigher, weigh
from toolkit.runtime.tasks.task import CocoEntry, Task, crowd_outline, in_pixels, numbers
from toolkit.runtime.tiles.merging import Merged
from toolkit.runtime.unpacking import RowIndex

_EDGES = np.array([0, 0, 1, 1], np.float32)
_MARGINS = np.array([-0.5, -0.5, 1.5, 1.5])  # in cells, for both steps of interpolation


class MaskTask(Task):
    name = field = "masks"

    def describe(self, further: Sequence[int]) -> str:
        return f"masks from {further[0]} prototypes"

    def resident(self, stream: Stream, variant: Variant) -> Resident | None:
        channels, height, width = (side or 0 for side in variant.outputs[-1].shape)
        return Weigher(stream, channels, height, width).prototypes if channels <= MOST_CHANNELS else None

    def column(
        self,
        outputs: Sequence[Any],
        rows: Sequence[RowIndex],
        found: list[Detections],
        places: Sequence[Placement],
    ) -> Iterator[Masks]:
        coefficients, prototypes = outputs
        grids = [_grid(place, *prototypes.shape[2:]) for place in places]
        # fmin and fmax also get rid of NaN, which must never become an address.
        pixels = [
            np.fmin(np.fmax(np.ceil(f.boxes), 0), at.frame[2]) for f, at in zip(found, places, strict=True)
        ]
        windows = list(map(_windows, pixels, grids))
        weights = [every[kept] for every, kept in zip(coefficients, rows, strict=False)]
        logits = map(_Logits, grids, pixels, windows, weigh(prototypes, weights, windows))
        return (Masks(place.height, place.width, each) for place, each in zip(places, logits, strict=True))

    def of_tiles(self, merged: Merged, results: Sequence[Detections]) -> Detections:
        return self._with(merged.found, Masks(*merged.picture, _OfTiles(merged, list(map(_masks, results)))))

    def _no_column(self, manifest: Manifest) -> Masks:
        return Masks(0, 0, [])

    def served(self, manifest: Manifest) -> list[TensorSpec]:
        return [*super().served(manifest)[:3], TensorSpec(name="masks", dtype="bool", shape=(None,) * 3)]

    def saved(self, result: Any) -> Iterator[np.ndarray]:
        from faster_coco_eval.core.mask import encode

        yield from super().saved(result)
        places, runs = [], []
        for left, top, pixels in map(result.masks.region, range(len(result))):
            places.append((left, top, *pixels.shape))
            runs.append(encode(np.asfortranarray(pixels, np.uint8))["counts"] if pixels.size else b"")
        yield np.array(result.masks.shape[1:])
        yield np.array(places, np.int32).reshape(-1, 4)
        yield np.frombuffer(b" ".join(runs), np.uint8)

    def _read_column(self, read: Callable[[], np.ndarray]) -> Masks:
        height, width = read().tolist()
        return Masks(height, width, _Runs(read().tolist(), read().tobytes().split(b" ")))

    def entry(self, found: Detections, index: int) -> CocoEntry:
        from faster_coco_eval.core.mask import frPyObjects

        masks = _masks(found)
        size = list(masks.shape[1:])
        packed = frPyObjects({"size": size, "counts": run_lengths(masks.region(index), *size)}, *size)
        return {"segmentation": {"size": size, "counts": packed["counts"].decode()}}

    def figure(self, found: Detections, index: int) -> Figure:
        return replace(super().figure(found, index), mask=_masks(found).region(index))

    def likeness(self, first: Detections, second: Detections, pairs: tuple[np.ndarray, ...]) -> np.ndarray:
        one, other = _masks(first), _masks(second)
        return np.array([mask_iou(one.region(a), other.region(b)) for a, b in zip(*pairs, strict=True)])

    def truth(self, entry: CocoEntry, width: int, height: int, manifest: Manifest) -> CocoEntry:
        given = entry.get("segmentation")
        if isinstance(given, dict):
            return {"segmentation": _checked_runs(given, width, height)}
        parts = given if isinstance(given, list) else []
        parts = [parts] if parts and not isinstance(parts[0], list) else parts  # one, without its own list
        outlines = [each for part in parts if len(each := numbers(part, "outlines")) >= 6]
        outlines = outlines or [np.array(crowd_outline(entry))] * entry["iscrowd"]
        if not outlines or any(len(each) % 2 for each in outlines):
            raise ValueError("has no outline, as three or more pairs of x and y")
        in_pixels(np.concatenate(outlines), entry, "an outline")
        # Far outside the image, the library would draw for ever.
        limit = 2 * max(width, height)
        return {"segmentation": [each.clip(-limit, limit).tolist() for each in outlines]}

    def evaluation(self, truths: Any, results: Any, sigmas: Sequence[float], **options: Any) -> Any:
        from faster_coco_eval import COCOeval_faster

        return COCOeval_faster(truths, results, "segm", **options)


def _masks(found: Detections) -> Masks:
    assert found.masks is not None
    return found.masks


def _checked_runs(given: CocoEntry, width: int, height: int) -> CocoEntry:
    from faster_coco_eval.mask_api_new_cpp import toUncompressedRLE

    counts, size = given.get("counts"), [height, width]
    if numbers(given.get("size") or [], "sizes").tolist() != size:
        raise ValueError(f"has a mask whose size is not {size}, the image's height and width")
    if isinstance(counts, str):
        try:
            counts = toUncompressedRLE([{"size": size, "counts": counts}])[0]["counts"]
        except (RuntimeError, ValueError, OverflowError):
            raise ValueError(f"has run lengths that are not COCO's code, starting {counts[:12]!r}") from None
    runs = numbers(counts or [], "run lengths")
    if runs.sum() != height * width or runs.min() < 0:  # the library would never end
        raise ValueError("has run lengths that do not add up to the image's pixels")
    return {"size": size, "counts": runs.astype(int).tolist()}


@dataclass(frozen=True)
class _Grid:
    """How an image lies on the prototypes' cells. Each array has x and y twice, as a box has."""

    scale: np.ndarray  # pixel p is at cell `p * scale + offset`
    offset: np.ndarray
    last: np.ndarray  # cell
    # As in Ultralytics, cells are first divided until the image's edges fall between parts, and cut there.
    parts: int
    ends: list[int]  # the first and the last part on the image


@functools.lru_cache(4096)
def _grid(place: Placement, rows: int, columns: int) -> _Grid:
    cells = np.array((columns, rows) * 2) / (place.canvas * 2)  # for each of the canvas's pixels
    edges = cells * (place.left, place.top, place.left + place.inner[0], place.top + place.inner[1])
    parts = next((each for each in (1, 2, 4) if np.allclose(edges * each, (edges * each).round())), 8)
    scale = cells * ((place.scale_x, place.scale_y) * 2)
    first = np.floor(edges[:2] * parts + 1e-6)
    ends = np.r_[first, np.maximum(np.ceil(edges[2:] * parts - 1e-6) - 1, first)].astype(int).tolist()
    return _Grid(
        scale, scale / 2 + np.tile(edges[:2], 2) - 0.5, np.array((columns, rows) * 2) - 1, parts, ends
    )


def _windows(pixels: np.ndarray, grid: _Grid) -> np.ndarray:
    """int32 `[n, 4]`: left, top, columns and rows of the cells that each box's pixels depend on."""
    cells = np.floor((pixels - _EDGES) * grid.scale + (grid.offset + _MARGINS))
    windows = np.minimum(np.maximum(cells, 0), grid.last).astype(np.int32)
    windows[:, 2:] = np.maximum(windows[:, 2:] - windows[:, :2], 0) + 1
    return windows


@dataclass(frozen=True)
class _Logits(Sequence[Region]):
    """Each mask as the sums in its window, which are enlarged to the image's pixels on demand."""

    grid: _Grid
    pixels: np.ndarray  # [n, 4]: the first column and row of each box, and those just after it
    windows: np.ndarray
    sums: np.ndarray  # window after window

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: Any) -> Any:
        grid, pixels, before = self.grid, self.pixels[index].astype(int).tolist(), self.windows[:index]
        start, (*corner, columns, rows) = int(before[:, 2] @ before[:, 3]), self.windows[index].tolist()
        if pixels[2] <= pixels[0] or pixels[3] <= pixels[1]:
            return Region(0, 0, np.zeros((0, 0), bool))
        values = self.sums[start : start + rows * columns].reshape(rows, columns)
        for axis in 0, 1:
            at = np.arange(pixels[axis], pixels[axis + 2]) * grid.scale[axis] + grid.offset[axis]
            at = ((at + 0.5) * grid.parts - 0.5).clip(*grid.ends[axis::2])
            parts = np.arange(int(at[0]), int(at[-1]) + 2)
            values = _between(values.T, (parts + 0.5) / grid.parts - 0.5 - corner[axis])
            values = _between(values, at - parts[0])
        return Region(pixels[0], pixels[1], values > 0)


def _between(rows: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Linear interpolation along the first axis."""
    at = at.clip(0, len(rows) - 1)
    low = at.astype(np.intp)
    values = np.diff(rows, axis=0, append=rows[-1:])[low]
    values *= (at - low).astype(np.float32)[:, None]
    values += rows[low]
    return values


@dataclass(frozen=True)
class _OfTiles(Sequence[Region]):
    """Each object's mask, put together from its tiles' on demand."""

    merged: Merged
    masks: Sequence[Masks]  # of each tile

    def __len__(self) -> int:
        return len(self.merged.rows)

    def __getitem__(self, index: Any) -> Any:
        return united([self._moved(row) for row in self.merged.pieces.get(index, [self.merged.rows[index]])])

    def _moved(self, row: int) -> Region:
        tile, (x, y) = self.merged.tiles[row], self.merged.windows[row, :2].astype(int).tolist()
        left, top, pixels = self.masks[tile].region(row - np.searchsorted(self.merged.tiles, tile))
        return Region(left + x, top + y, pixels)


@dataclass(frozen=True)
class _Runs(Sequence[Region]):
    """Each mask's region, in COCO's run-length code."""

    places: list[list[int]]  # left, top, height and width
    runs: list[bytes]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        from faster_coco_eval.core.mask import decode

        (left, top, *size), counts = self.places[index], self.runs[index]
        return Region(left, top, (decode({"size": size, "counts": counts}) if counts else np.zeros(size)) > 0)
