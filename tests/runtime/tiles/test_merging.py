"""The rule for merging, on what a flawless detector would find in each tile."""

from dataclasses import replace

import numpy as np
import pytest

from toolkit.images.tiling import Tiling, grid_of
from toolkit.runtime.detections import Detections, box_iou, touching
from toolkit.runtime.tasks.keypoints import KeypointTask
from toolkit.runtime.tasks.rotated import RotatedTask, corners, hull, rotated_iou
from toolkit.runtime.tiles.merging import WEAK, merge
from toolkit.runtime.tiles.seams import touching_across

WIDTH, HEIGHT, TILE = 1000, 700, (200, 300)
GRID = grid_of(WIDTH, HEIGHT, Tiling(TILE))


def found_in(window, boxes, labels=None, scores=None, least=4):
    """The parts of `boxes` that a window shows, in its own pixels."""
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    parts = (boxes - np.tile(window[:2], 2)).clip(0, np.tile(window[2:] - window[:2], 2))
    labels = np.zeros(len(boxes), np.int32) if labels is None else labels
    scores = np.full(len(boxes), 0.9, np.float32) if scores is None else scores
    return Detections(parts, scores, labels).take((parts[:, 2:] - parts[:, :2]).min(1) >= least)


def seen_by_all(grid, boxes, labels=None, least_in_whole=100):
    *tiles, whole = grid.corners
    return [
        *(found_in(each, boxes, labels) for each in tiles),
        found_in(whole, boxes, labels, least=least_in_whole),
    ]


def scattered(seed, count, sides):
    """Boxes that keep clear of each other."""
    random, boxes = np.random.default_rng(seed), np.empty((0, 4))
    for _ in range(count):
        size = random.uniform(*sides, 2)
        corner = random.uniform(0, (WIDTH, HEIGHT) - size)
        if not box_iou(np.r_[corner - 8, corner + size + 8][None], boxes).any():
            boxes = np.vstack([boxes, np.r_[corner, corner + size]])
    return boxes


@pytest.mark.parametrize("overlap", [0, 0.05, 0.2, 0.75])
@pytest.mark.parametrize("side", [100, 299, 300, 301, 1000, 1777])
def test_tiles_cover_the_picture_and_overlap_as_much_as_was_asked(side, overlap):
    grid = grid_of(side, 50, Tiling((300, 300), overlap))
    assert (grid.lefts[0], grid.lefts[-1] + grid.tile[1], grid.tile[0]) == (0, side, 50)
    assert np.all(np.diff(grid.lefts) <= 300 - int(300 * overlap))
    assert (len(grid.lefts) - 2) * (300 - int(300 * overlap)) + 300 < max(side, 301), "one fewer would do"


@pytest.mark.parametrize("overlap", [0.05, 0.2, 0.5])
@pytest.mark.parametrize("sides", [(12, 40), (20, 180), (20, 650)])
@pytest.mark.parametrize("least_in_whole", [100, np.inf])
def test_every_object_comes_back_once_and_whole(sides, overlap, least_in_whole):
    grid = grid_of(WIDTH, HEIGHT, Tiling(TILE, overlap))
    for seed in range(10):
        boxes = scattered(seed, 150, sides)
        found = merge(grid, seen_by_all(grid, boxes, None, least_in_whole), False, 0.01).found
        assert len(found) == len(boxes)
        assert box_iou(boxes, found.boxes).max(1).min() > 0.95
        assert found.scores.min() == np.float32(0.9)


def test_pieces_are_joined_where_tiles_only_meet():
    grid, boxes = grid_of(900, 400, Tiling(TILE, 0)), [[250, 150, 340, 260], [580, 20, 640, 50]]
    found = merge(grid, seen_by_all(grid, boxes, None, np.inf), False, 0.5).found
    assert sorted(found.boxes.tolist()) == boxes


def test_neighbours_in_one_tile_stay_apart_however_much_they_overlap():
    left = int(GRID.lefts[1])
    boxes = [[left + 10, 20, left + 50, 60], [left + 12, 22, left + 52, 62]]
    results = seen_by_all(GRID, boxes)
    assert sorted(merge(GRID, results, False, 0.5).found.boxes.tolist()) == boxes
    results[1] = results[1][0]  # it takes the two for one
    assert sorted(merge(GRID, results, False, 0.5).found.boxes.tolist()) == boxes


@pytest.mark.parametrize(("is_agnostic", "count"), [(False, 2), (True, 1)])
def test_two_tiles_classes_are_one_object_only_for_an_agnostic_model(is_agnostic, count):
    results = seen_by_all(GRID, [[GRID.lefts[1] + 10, 20, GRID.lefts[1] + 50, 60]])
    results[1].labels[:] = 1
    assert len(merge(GRID, results, is_agnostic, 0.5).found) == count


def test_the_whole_picture_completes_what_only_one_tile_found():
    box = [100, 50, 700, 500]
    results = [each[:0] if 0 < at < GRID.count else each for at, each in enumerate(seen_by_all(GRID, [box]))]
    assert merge(GRID, results, False, 0.01).found.boxes.tolist() == [box]
    results[-1] = results[-1][:0]
    assert merge(GRID, results, False, 0.01).found.scores.tolist() == pytest.approx([0.45])


def noisy(seed):
    """Piles of boxes of two classes, on which the tiles disagree."""
    random = np.random.default_rng(seed)
    corner = random.uniform(-50, (WIDTH, HEIGHT), (300, 2))
    boxes, labels = (
        np.hstack([corner, corner + random.uniform(5, 250, (300, 2))]),
        random.integers(2, size=300),
    )
    return [
        found_in(each, boxes + random.normal(0, 4, boxes.shape), labels, random.random(300, np.float32) ** 3)
        for each in GRID.corners
    ]


@pytest.mark.parametrize("seed", range(4))
def test_a_threshold_only_filters_the_result(seed):
    results = noisy(seed)
    everything = merge(GRID, results, False, 0).found
    for threshold in 0.02, 0.06, WEAK, 0.3, 0.7:
        passing = [each.take(each.scores >= min(threshold, WEAK)) for each in results]
        found, expected = (
            merge(GRID, passing, False, threshold).found,
            everything[everything.scores >= threshold],
        )
        assert len(found) > 10
        np.testing.assert_array_equal(
            np.c_[found.boxes, found.scores], np.c_[expected.boxes, expected.scores]
        )


@pytest.mark.parametrize("seed", range(4))
def test_the_seams_give_the_pairs_that_trying_them_all_gives(seed):
    results = noisy(seed)
    tiles = np.repeat(range(len(results)), list(map(len, results)))
    boxes = np.vstack([each.boxes for each in results]) + np.tile(GRID.corners[tiles, :2], 2)
    labels = np.concatenate([each.labels for each in results])
    every = zip(*touching(boxes, labels, boxes, labels), strict=True)
    found = sorted(zip(*touching_across(GRID, tiles, boxes.T, labels), strict=True))
    assert found == [(one, other) for one, other in every if one < other and tiles[one] != tiles[other]]


def test_no_boxes_give_none():
    found = merge(GRID, seen_by_all(GRID, []), False, 0.5).found
    assert (found.boxes.shape, found.boxes.dtype, found.scores.dtype) == ((0, 4), np.float32, np.float32)


def test_each_keypoint_of_an_object_in_pieces_comes_from_a_tile_that_shows_it():
    points, results = np.array([[30, 30], [420, 60], [250, 90]], np.float32), []
    for found, window in zip(
        seen_by_all(GRID, [[20, 20, 450, 100]], None, np.inf), GRID.corners, strict=True
    ):
        own = np.c_[points.clip(window[:2], window[2:]) - window[:2], np.ones(3, np.float32)]
        results.append(replace(found, keypoints=np.repeat(own[None], len(found), 0)))
    found = KeypointTask().of_tiles(merge(GRID, results, False, 0.5), results)
    np.testing.assert_array_equal(found.keypoints[..., :2], [points])


def test_a_slanted_box_in_pieces_comes_back_whole():
    ship, results = np.array([480, 330, 620, 24, 0.6], np.float32), []
    direction = np.array([np.cos(ship[4]), np.sin(ship[4])])
    line = ship[:2] + np.linspace(-310, 310, 621)[:, None] * direction
    for at, window in enumerate(GRID.corners):
        inside = line[((line >= window[:2]) & (line <= window[2:])).all(1) & (at < GRID.count)] - window[:2]
        pieces = [[*(inside[0] + inside[-1]) / 2, len(inside) - 1, *ship[3:]]] if len(inside) > 20 else []
        rotated = np.array(pieces, np.float32).reshape(-1, 5)
        upright = found_in(window, hull(rotated) + np.tile(window[:2], 2))
        results.append(replace(upright, rotated=rotated))
    found = RotatedTask().of_tiles(merge(GRID, results, False, 0.01), results)
    assert rotated_iou(found.rotated, corners(ship)) == pytest.approx([1], abs=0.01)
    np.testing.assert_allclose(found.boxes, hull(ship[None]), atol=1)
