"""Which boxes of a picture's tiles show the same object, and that object's box. docs/tiles.md has the rule.

A box under `WEAK` never changes a better one. So if tiles are run from that score or lower, a higher
threshold only filters the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.images.tiling import Grid
from toolkit.package.literals import Size
from toolkit.runtime.detections import Detections, paired_iou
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
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # with these signs, each of a box's sides grows outwards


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
    """The boxes that take part, best first. Each `[n, 4]` array is signed by `_OUTWARD`."""

    rows: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    tiles: np.ndarray
    sides: np.ndarray
    edges: np.ndarray  # of its tile
    gaps: np.ndarray  # from those, in tiles; infinite where the picture ends there
    margin: np.ndarray  # `_CUT` in pixels

    @property
    def reaches(self) -> np.ndarray:
        """Cut sides go a little beyond the edge, so that pieces meet even where tiles do not overlap."""
        return np.where(self.gaps < _CUT, self.edges + self.margin, self.sides)


def merge(grid: Grid, results: Sequence[Detections], is_agnostic: bool, threshold: float) -> Merged:
    """`results` are those of `grid.rectangles`, each in its own pixels."""
    tiles = np.repeat(np.arange(len(results)), [len(each) for each in results])
    windows = grid.corners[tiles]
    boxes = np.concatenate([each.boxes for each in results]) + np.tile(windows[:, :2], 2)
    scores = np.concatenate([each.scores for each in results])
    labels = np.concatenate([each.labels for each in results])
    seen = _sightings(grid, tiles, boxes, scores, 0 * labels if is_agnostic else labels)

    better, worse = touching_across(grid, seen.tiles, seen.reaches * _OUTWARD, seen.classes)
    likeness = _likeness(seen, better, worse)
    is_link, is_weak = likeness > 0, seen.scores[worse] < WEAK
    links = np.flatnonzero(is_link & ~is_weak)
    links = links[np.lexsort((better[links], worse[links], -(likeness * seen.scores[worse])[links]))]
    heads = _linked(seen.tiles, better[links], worse[links])

    # From here on, an object's values stand at the index of its head, which is its best box.
    is_whole = seen.tiles == grid.count
    sides, leads, is_fragment = _outlines(seen, heads, is_whole)
    parts, wholes = _nested(heads, sides, better, worse)
    is_doubtful = is_fragment | _is_group(seen, heads, is_whole, is_fragment, parts, wholes)
    own_scores = np.where(is_doubtful, seen.scores * np.float32(_DOUBT), seen.scores)
    is_kept = (heads == np.arange(len(heads))) & (own_scores >= np.float32(threshold))
    is_kept[worse[is_link & is_weak]] = False
    may_go = is_fragment[parts] & (own_scores[wholes] > own_scores[parts])
    is_kept[_absorbed(seen.tiles, heads, parts[may_go], wholes[may_go])] = False

    kept = np.flatnonzero(is_kept)
    kept = kept[np.argsort(-own_scores[kept], kind="stable")]
    found = Detections(sides[kept] * _OUTWARD + np.float32(0), own_scores[kept], labels[seen.rows[kept]])
    rows = seen.rows[np.where(leads[kept] < 0, kept, leads[kept])]
    members = _members(heads, np.flatnonzero((leads[heads] < 0) & ~is_whole))
    pieces = {at: seen.rows[members[head]] for at, head in enumerate(kept.tolist()) if head in members}
    return Merged(found, rows, pieces, tiles, windows, (grid.height, grid.width))


def _sightings(
    grid: Grid, tiles: np.ndarray, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray
) -> _Sightings:
    extent = np.array(grid.tile[::-1] * 2, np.float32)
    is_needless = (boxes[:, 2:] - boxes[:, :2] < _SMALL * extent[:2]).all(1) & (tiles == grid.count)
    for axis, starts in enumerate((grid.lefts, grid.tops)):
        last_start = starts[np.searchsorted(starts, boxes[:, axis], "right") - 1]
        is_needless &= boxes[:, axis + 2] <= last_start + extent[axis]
    rows = np.flatnonzero(~is_needless & np.isfinite(boxes).all(1))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    sides, edges = boxes[rows] * _OUTWARD, grid.corners[tiles[rows]] * _OUTWARD
    gaps = np.where(edges == grid.corners[-1] * _OUTWARD, np.inf, (edges - sides) / extent)
    return _Sightings(rows, scores[rows], classes[rows], tiles[rows], sides, edges, gaps, _CUT * extent)


def _likeness(seen: _Sightings, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each pair, or 0 for two objects. Beyond an edge that one may be cut at, nothing counts."""
    limits, reaches = np.where(seen.gaps < _NEAR, seen.edges + seen.margin, np.inf), seen.reaches
    one, other = np.minimum(reaches[first], limits[second]), np.minimum(reaches[second], limits[first])
    iou, is_cut = paired_iou(one * _OUTWARD, other * _OUTWARD), seen.gaps < _CUT
    goes_on = is_cut[first] & (seen.edges[second] > seen.edges[first])
    comes_from = is_cut[second] & (seen.edges[first] > seen.edges[second])
    are_facing = (goes_on & np.roll(comes_from, 2, 1)).any(1)
    return np.where(iou > np.where(are_facing, _SAME_IF_CUT, _SAME), iou, 0)


def _linked(tiles: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Each box's head, after the links in their order. One that would join a tile's own boxes is left out."""
    heads = list(range(len(tiles)))
    boxes_of, tiles_of = [[box] for box in heads], [{tile} for tile in tiles.tolist()]  # by head
    for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
        if tiles_of[heads[first]].isdisjoint(tiles_of[heads[second]]):
            head, other = sorted((heads[first], heads[second]))
            boxes_of[head] += boxes_of[other]
            tiles_of[head] |= tiles_of[other]
            for box in boxes_of[other]:
                heads[box] = head
    return np.array(heads, np.intp)


def _outlines(seen: _Sightings, heads: np.ndarray, is_whole: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each object's sides; the box that gives them, or -1 for its pieces' hull; and whether that is cut."""
    count, of_tiles = len(heads), np.flatnonzero(~is_whole)
    hulls = np.full((count, 4), -np.inf, np.float32)
    np.maximum.at(hulls, heads[of_tiles], seen.sides[of_tiles])
    is_cut = (seen.gaps < _CUT) | ((seen.gaps < _NEAR) & (hulls[heads] > seen.edges + seen.margin))
    is_closed, has_end = np.zeros((count, 4), bool), ~is_cut & (seen.sides > hulls[heads] - seen.margin)
    np.logical_or.at(is_closed, heads[of_tiles], has_end[of_tiles])
    is_open, leads = is_closed.sum(1) < 4, np.full(count, -1)
    # The last one wins: the best tile that saw all of it, and else the whole picture if pieces are missing.
    for may_lead in is_whole & is_open[heads], ~is_whole & ~is_cut.any(1):
        offers = np.flatnonzero(may_lead)
        led, firsts = np.unique(heads[offers], return_index=True)
        leads[led] = offers[firsts]
    return np.where(leads[:, None] < 0, hulls, seen.sides[leads]), leads, is_open & (leads < 0)


def _nested(
    heads: np.ndarray, sides: np.ndarray, firsts: np.ndarray, seconds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the objects whose boxes touch: each that lies inside another, and that other."""
    parts, wholes = heads[np.concatenate([firsts, seconds])], heads[np.concatenate([seconds, firsts])]
    is_inside = _area(np.minimum(sides[parts], sides[wholes])) > _INSIDE * _area(sides)[parts]
    return np.divmod(np.unique((parts * len(heads) + wholes)[is_inside & (parts != wholes)]), len(heads))


def _is_group(
    seen: _Sightings,
    heads: np.ndarray,
    is_whole: np.ndarray,
    is_fragment: np.ndarray,
    parts: np.ndarray,
    wholes: np.ndarray,
) -> np.ndarray:
    """Shrunk, several small objects can look like one. Tiles then see those better, and nothing of this."""
    is_alone = is_whole & (np.bincount(heads, minlength=len(heads)) == 1)
    members = wholes[~is_fragment[parts] & (parts < wholes)]
    return is_alone & (np.bincount(members, minlength=len(heads)) >= _GROUP)


def _absorbed(tiles: np.ndarray, heads: np.ndarray, parts: np.ndarray, wholes: np.ndarray) -> list[int]:
    """Those parts whose own tiles did not report their wholes, and so may have seen a piece of them."""
    tiles_of: dict[int, set[int]] = {head: set() for head in np.r_[parts, wholes].tolist()}
    for head, tile in zip(heads.tolist(), tiles.tolist(), strict=True):
        if head in tiles_of:
            tiles_of[head].add(tile)
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [part for part, whole in pairs if tiles_of[part].isdisjoint(tiles_of[whole])]


def _area(sides: np.ndarray) -> np.ndarray:
    return np.maximum(sides[:, :2] + sides[:, 2:], 0).prod(1)


def _members(heads: np.ndarray, boxes: np.ndarray) -> dict[int, list[int]]:
    """Those of these boxes that share their head with another, by that head."""
    members: dict[int, list[int]] = {}
    for box, head in zip(boxes.tolist(), heads[boxes].tolist(), strict=True):
        members.setdefault(head, []).append(box)
    return {head: each for head, each in members.items() if len(each) > 1}
