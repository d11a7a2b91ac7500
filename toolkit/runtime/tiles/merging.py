"""Which boxes of a picture's tiles show the same object, and that object's box.

1. Two boxes of one class and of different tiles are one object if they are alike in what both tiles see.
2. The surest pairs are joined first, and an object never gets two boxes of one tile.
3. An object has its best box's score. Its box is the best one that is not cut, or else the hull of its
   pieces. If that is still cut, it is the whole picture's box.
4. A piece whose rest was not found is doubted, or dropped if it lies in another tile's better object.
5. The whole picture's box is dropped if it is small and one tile holds it. It is doubted if no tile agrees
   and it surrounds two better objects, since a shrunk group can look like one.

A box under `WEAK` never changes a better one. So if tiles are run from that score or lower, a higher
threshold only filters the result.

Boxes are `[4, n]` here, since NumPy is several times slower along an axis of four. Their left and top sides
are negated, so that all four grow outwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.images.tiling import Grid
from toolkit.package.literals import Size
from toolkit.runtime.detections import Detections
from toolkit.runtime.tiles.seams import touching_across

WEAK = 0.1

# In tiles. A box this near an inner edge is cut there, or may be if its object goes on beyond it.
_CUT, _NEAR = 0.01, 0.05
_SAME = 0.5  # the IoU of two boxes, in what both tiles see
_SAME_IF_CUT = 0.1  # where both are cut and face each other: a slanted object's pieces share little
_SMALL = 0.5  # of a tile. A tile that holds such an object sees it better than the whole picture does.
_DOUBT = 0.5  # times its score, for a piece whose rest is not found, and for a box around a group
_INSIDE = 0.7  # of a box's area, for it to lie in another
_GROUP = 2
_OUTWARD = np.array([[-1], [-1], [1], [1]], np.float32)


@dataclass(frozen=True)
class Merged:
    """A picture's objects, best first. A row counts through the boxes of all its tiles, in their order."""

    found: Detections  # boxes only
    rows: np.ndarray  # the one that stands for each object
    pieces: dict[int, np.ndarray]  # the rows of each object that was joined from pieces, by its index
    tiles: np.ndarray  # of each row
    windows: np.ndarray  # of each row: its tile, as a box
    picture: Size


@dataclass(frozen=True)
class _Sightings:
    """The boxes that take part, best first."""

    rows: np.ndarray
    scores: np.ndarray
    tiles: np.ndarray
    is_whole: np.ndarray  # from the pass on the whole picture
    sides: np.ndarray
    is_cut: np.ndarray  # for each side
    margin: np.ndarray  # `_CUT` in pixels
    # A margin beyond each edge of its tile that it is near, or infinity. So pieces meet without overlap too.
    limits: np.ndarray
    reaches: np.ndarray  # its sides, with the cut ones at their limits


@dataclass(frozen=True)
class _Objects:
    """An object's values stand at the index of its head, which is its best box."""

    heads: np.ndarray  # of each box
    sides: np.ndarray
    leads: np.ndarray  # the box that gives those, or -1 for the hull of its pieces
    is_fragment: np.ndarray  # that hull is cut


def merge(grid: Grid, results: Sequence[Detections], is_agnostic: bool, threshold: float) -> Merged:
    """`results` are those of `grid.rectangles`, each in its own pixels."""
    tiles = np.repeat(np.arange(len(results)), [len(each) for each in results])
    windows = grid.corners.take(tiles, 0)
    boxes = np.concatenate([each.boxes for each in results]) + windows[:, [0, 1, 0, 1]]
    labels = np.concatenate([each.labels for each in results])
    seen = _sightings(grid, tiles, boxes.T, np.concatenate([each.scores for each in results]))

    classes = labels[seen.rows] * (not is_agnostic)
    better, worse = touching_across(grid, seen.tiles, seen.reaches * _OUTWARD, classes)
    strengths = _likeness(seen, better, worse) * seen.scores[worse]
    is_link, is_weak = strengths > 0, seen.scores[worse] < WEAK
    links = np.flatnonzero(is_link & ~is_weak)
    links = links[np.lexsort((better[links] + len(tiles) * worse[links], -strengths[links]))]
    objects = _objects(seen, _linked(seen.tiles, better[links], worse[links]))

    ends = objects.heads[better], objects.heads[worse]
    parts, wholes = np.concatenate(ends), np.concatenate(ends[::-1])
    is_doubtful = objects.is_fragment | _is_group(seen, objects, parts, wholes)
    scores = np.where(is_doubtful, seen.scores * np.float32(_DOUBT), seen.scores)
    is_kept = (objects.heads == np.arange(len(scores))) & (scores >= np.float32(threshold))
    is_kept[worse[is_link & is_weak]] = False
    may_go = (is_kept & objects.is_fragment)[parts] & (scores[wholes] > scores[parts])
    is_kept[_absorbed(seen, objects, parts[may_go], wholes[may_go])] = False

    kept = np.flatnonzero(is_kept)
    kept = kept[np.argsort(-scores[kept], kind="stable")]
    outlines = np.ascontiguousarray(np.abs(objects.sides[:, kept]).T)
    rows = seen.rows[np.where(objects.leads[kept] < 0, kept, objects.leads[kept])]
    found = Detections(outlines, scores[kept], labels[seen.rows[kept]])
    return Merged(found, rows, _pieces(seen, objects, kept), tiles, windows, (grid.height, grid.width))


def _sightings(grid: Grid, tiles: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> _Sightings:
    extent = np.array(grid.tile[::-1] * 2, np.float32)[:, None]
    is_needless = tiles == grid.count
    for axis, starts in enumerate((grid.lefts, grid.tops)):
        low, high = boxes[axis::2, tiles == grid.count]
        is_held = high <= starts[np.searchsorted(starts, low, "right") - 1] + extent[axis]
        is_needless[tiles == grid.count] &= is_held & (high - low < _SMALL * extent[axis])
    rows = np.flatnonzero(~is_needless & np.isfinite(sum(boxes)))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    corners, margin = grid.corners.T * _OUTWARD, _CUT * extent
    inner_edges = np.where(corners == corners[:, -1:], np.inf, corners)
    sides, edges = boxes.take(rows, 1) * _OUTWARD, inner_edges.take(tiles[rows], 1)
    is_cut, limits = edges - sides < margin, np.where(edges - sides < _NEAR * extent, edges + margin, np.inf)
    is_whole, reaches = tiles[rows] == grid.count, np.where(is_cut, limits, sides)
    return _Sightings(rows, scores[rows], tiles[rows], is_whole, sides, is_cut, margin, limits, reaches)


def _area(sides: np.ndarray) -> np.ndarray:
    return np.maximum(sides[0] + sides[2], 0) * np.maximum(sides[1] + sides[3], 0)


def _likeness(seen: _Sightings, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The IoU of each pair, or 0 for two objects. Beyond an edge that one may be cut at, nothing counts."""
    first, second = seen.reaches.take(firsts, 1), seen.reaches.take(seconds, 1)
    one = np.minimum(first, seen.limits.take(seconds, 1))
    other = np.minimum(second, seen.limits.take(firsts, 1))
    shared = _area(np.minimum(one, other))
    iou = shared / np.maximum(_area(one) + _area(other) - shared, np.finfo(np.float32).tiny)
    goes_on = seen.is_cut.take(firsts, 1) & (second > first)
    comes_from = seen.is_cut.take(seconds, 1) & (first > second)
    are_facing = (goes_on & comes_from[[2, 3, 0, 1]]).any(0)
    return iou * ((iou > _SAME) | (are_facing & (iou > _SAME_IF_CUT)))


def _linked(tiles: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Each box's head, after the links in their order. One that would join a tile's own boxes is left out."""
    heads = list(range(len(tiles)))
    boxes_of = [{tile: box} for box, tile in enumerate(tiles.tolist())]  # by head, and then by tile
    for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
        head, other = heads[first], heads[second]
        if head != other and boxes_of[head].keys().isdisjoint(boxes_of[other]):
            if other < head:
                head, other = other, head
            boxes_of[head].update(boxes_of[other])
            for box in boxes_of[other].values():
                heads[box] = head
    return np.array(heads, np.intp)


def _objects(seen: _Sightings, heads: np.ndarray) -> _Objects:
    count, sides = len(heads), np.where(seen.is_whole, -np.inf, seen.sides)
    hulls = np.full((4, count), -np.inf, np.float32)
    for hull, side in zip(hulls, sides, strict=True):
        np.maximum.at(hull, heads, side)
    own_hulls = hulls.take(heads, 1)
    is_cut = seen.is_cut | (own_hulls > seen.limits)
    is_closed = np.zeros((4, count), bool)
    ending_sides, ending_boxes = np.nonzero(~is_cut & (sides > own_hulls - seen.margin))
    is_closed[ending_sides, heads[ending_boxes]] = True
    is_open, leads = is_closed.sum(0) < 4, np.full(count, -1)
    # The last one wins: the best tile that saw all of it, and else the whole picture if pieces are missing.
    for may_lead in seen.is_whole & is_open[heads], ~seen.is_whole & ~is_cut.any(0):
        offers = np.flatnonzero(may_lead)
        led, firsts = np.unique(heads[offers], return_index=True)
        leads[led] = offers[firsts]
    return _Objects(
        heads, np.where(leads < 0, hulls, seen.sides.take(leads, 1)), leads, is_open & (leads < 0)
    )


def _nested(objects: _Objects, parts: np.ndarray, wholes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those pairs whose first lies inside its second, each once."""
    part, whole, count = objects.sides.take(parts, 1), objects.sides.take(wholes, 1), len(objects.heads)
    is_inside = _area(np.minimum(part, whole)) > _INSIDE * _area(part)
    return np.divmod(np.unique((parts * count + wholes)[is_inside]), count)


def _is_group(seen: _Sightings, objects: _Objects, parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Shrunk, several small objects can look like one. Tiles then see those better, and nothing of this."""
    is_alone = seen.is_whole & (np.bincount(objects.heads, minlength=len(objects.heads)) == 1)
    may_count = is_alone[wholes] & ~objects.is_fragment[parts] & (parts < wholes)
    _, groups = _nested(objects, parts[may_count], wholes[may_count])
    return np.bincount(groups, minlength=len(is_alone)) >= _GROUP


def _absorbed(seen: _Sightings, objects: _Objects, parts: np.ndarray, wholes: np.ndarray) -> list[int]:
    """The parts inside wholes that their own tiles did not report, and so may have seen a piece of."""
    parts, wholes = _nested(objects, parts, wholes)
    boxes_of = _boxes_by_head(objects.heads, np.isin(objects.heads, np.r_[parts, wholes]))
    tiles_of = {head: set(seen.tiles[boxes].tolist()) for head, boxes in boxes_of.items()}
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [part for part, whole in pairs if tiles_of[part].isdisjoint(tiles_of[whole])]


def _pieces(seen: _Sightings, objects: _Objects, kept: np.ndarray) -> dict[int, np.ndarray]:
    places, joined = np.full(len(objects.heads), -1), np.flatnonzero(objects.leads[kept] < 0)
    places[kept[joined]] = joined
    boxes_of = _boxes_by_head(objects.heads, (places[objects.heads] >= 0) & ~seen.is_whole)
    return {int(places[head]): seen.rows[boxes] for head, boxes in boxes_of.items() if len(boxes) > 1}


def _boxes_by_head(heads: np.ndarray, is_wanted: np.ndarray) -> dict[int, list[int]]:
    boxes_of: dict[int, list[int]] = {}
    for box, head in zip(np.flatnonzero(is_wanted).tolist(), heads[is_wanted].tolist(), strict=True):
        boxes_of.setdefault(head, []).append(box)
    return boxes_of
