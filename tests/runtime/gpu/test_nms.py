"""NMS on the CPU, in the emulated kernels and on the GPU: against torchvision and Ultralytics."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torchvision.ops import nms

from tests.runtime.gpu.emulation import HostStream, emulate
from tests.runtime.gpu.host import at_once
from toolkit.images.fitting import place, to_images
from toolkit.package.manifest import Canvas, TensorSpec
from toolkit.runtime import nms as on_cpu
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu import nms as on_gpu
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.nms import Rule
from toolkit.runtime.tasks.rotated import hull

REAL = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
EVERY = [*REAL, "emulated"]


@pytest.fixture
def finish(request, monkeypatch):
    """Takes what `toolkit.runtime.nms.finish` does."""
    if request.param == "cpu":
        yield on_cpu.finish
        return
    with ExitStack() as stack:
        if request.param == "gpu":
            stack.callback((stream := cuda.Stream()).close)
        else:
            emulate(monkeypatch)
            stream = HostStream()
        stack.enter_context(stream)

        def run(outputs, rule, thresholds, placements=()):
            names = ["candidates" if outputs[0].shape[-1] == 6 else "boxes", "a", "b", "c"]
            named = list(zip(names, map(np.ascontiguousarray, outputs), strict=False))
            specs = [
                TensorSpec(name=name, dtype=each.dtype.name, shape=each.shape[1:]) for name, each in named
            ]
            kernels = on_gpu.NmsKernels(stream, rule, specs, 320, len(outputs[0]))
            bindings = [Binding(name, each, stream.device_memory(each.nbytes)) for name, each in named]
            for each in bindings:
                cuda.call(
                    "cuMemcpyHtoDAsync", each.address, each.host.ctypes.data, each.host.nbytes, stream.handle
                )
            # A run must leave nothing behind for the next, and a race would not show every time.
            for least in [[0.9] * len(thresholds), *[thresholds] * (20 if request.param == "gpu" else 1)]:
                final = at_once(kernels.order, least, placements)
                kernels.enqueue(bindings, stream.handle)
                cuda.call("cuStreamSynchronize", stream.handle)
                if least is thresholds:
                    rows = [final.arrays[0][at, :count].tobytes() for at, count in enumerate(final.counts)]
                    assert seen.setdefault(id(kernels), (kernels, rows))[1] == rows
            return final

        seen = {}
        yield run


def table(corners, sides, scores, labels):
    return np.c_[corners, corners + sides, scores, labels].astype(np.float32)


def scatter(random, count):
    """Whole numbers and few scores, so that both scores and overlaps tie."""
    spread, classes = random.choice([3, 30, 300]), random.choice([1, 3, 80])
    corners, sides = random.integers(0, spread, (count, 2)), random.integers(0, 30, (count, 2))
    return table(corners, sides, random.integers(0, 17, count) / 16, random.integers(0, classes, count))


def chain(random, count):
    """Each box overlaps the next, so its fate depends on all that are before it."""
    corners = np.c_[np.arange(count), np.zeros(count)]
    return random.permutation(table(corners, (5, 9), np.linspace(1, 0.3, count), np.zeros(count)))


def pile(random, count):
    return table(random.random((count, 2)) * 40, (100, 100), random.random(count), np.zeros(count))


def empty(random, count):
    return scatter(random, count) * np.float32([1, 1, 1, 1, 0, 1])


def crowd(random, count):
    """Objects side by side, with six candidates each."""
    cells = np.arange(count) // 6
    corners = 20 * np.c_[cells % 80, cells // 80] + random.random((count, 2)) * 3
    return table(corners, (14, 14), random.uniform(0.3, 1, count), cells % 2)


def torchvision_keeps(rows, threshold, rule, most=None):
    """Class by class, as batched_nms does for many boxes. Its own shift for few rounds the corners."""
    passing = np.flatnonzero((rows[:, 4] >= np.float32(threshold)) & (rows[:, 4] > 0))
    best = passing[np.argsort(-rows[passing, 4], kind="stable")][:most]
    groups, kept = rows[best, 5] * (not rule.is_agnostic), np.zeros(len(best), bool)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        own = torch.from_numpy(rows[best[members]])
        kept[members[nms(own[:, :4].contiguous(), own[:, 4].contiguous(), rule.iou).numpy()]] = True
    return best[kept]


def assert_keeps(final, image, rows, kept):
    assert final.counts[image] == len(kept)
    for got, want in zip(final.arrays, (rows[kept, :4], rows[kept, 4], rows[kept, 5]), strict=False):
        np.testing.assert_array_equal(got[image, : len(kept)], want)


@pytest.mark.parametrize("finish", EVERY, indirect=True)
@pytest.mark.parametrize("seed", range(12))
def test_each_image_gets_torchvisions_boxes_at_its_own_threshold(finish, seed):
    random = np.random.default_rng(seed)
    count = [1, 33, 257, 420][seed % 4]
    rule = Rule([0.45, 0.5, 0.6, 0, 0.7, 1][seed % 6], is_agnostic=seed % 5 == 1)
    batch = np.stack([make(random, count) for make in (scatter, chain, empty, pile, scatter, crowd)])
    points = random.random((*batch.shape[:2], 2, 3), np.float32)
    thresholds = random.choice([0, 0.001, 0.25, 0.5], len(batch)).tolist()
    final = finish([batch, points], rule, thresholds)
    for image, (rows, threshold) in enumerate(zip(batch, thresholds, strict=True)):
        assert_keeps(final, image, rows, kept := torchvision_keeps(rows, threshold, rule))
        np.testing.assert_array_equal(final.arrays[3][image, : len(kept)], points[image, kept])


@pytest.mark.parametrize("finish", ["emulated"], indirect=True)
def test_full_runs_are_merged(finish):
    random, rule = np.random.default_rng(0), Rule(0.5)
    rows = np.concatenate([crowd(random, 1100), scatter(random, 1000)])
    assert_keeps(finish([rows[None]], rule, [0]), 0, rows, torchvision_keeps(rows, 0, rule))


@pytest.mark.parametrize("finish", REAL, indirect=True)
@pytest.mark.parametrize("make", [scatter, chain, pile, crowd])
def test_30000_candidates_are_exact(finish, make):
    rows, rule = make(np.random.default_rng(0), 30_000), Rule(0.5)
    assert_keeps(finish([rows[None]], rule, [0]), 0, rows, torchvision_keeps(rows, 0, rule))


@pytest.mark.parametrize("finish", EVERY, indirect=True)
def test_over_the_limit_the_best_are_taken_and_all_are_counted(finish, monkeypatch):
    for module in on_cpu, on_gpu:
        monkeypatch.setattr(module, "MOST_CANDIDATES", 100)
    rows, rule = np.zeros((10_000, 6), np.float32), Rule(0.5)
    rows[::50] = crowd(np.random.default_rng(0), 200)
    final = finish([rows[None]], rule, [0.1])
    assert_keeps(final, 0, rows, torchvision_keeps(rows, 0.1, rule, 100))
    assert final.passed[0] == 200


@pytest.mark.parametrize("finish", EVERY, indirect=True)
def test_what_a_graphs_own_nms_left_open_is_finished(finish):
    rows, rule = np.zeros((64, 6), np.float32), Rule(0.5)
    rows[:40] = sorted(chain(np.random.default_rng(0), 40), key=lambda row: -row[4])
    rows[:40, 5], rows[-1, 5] = 7, -5
    outputs = [rows[None, :, :4], rows[None, :, 4], rows[None, :, 5].astype(np.int32)]
    assert_keeps(finish(outputs, rule, [0]), 0, rows, np.arange(0, 40, 2))


@pytest.mark.parametrize("finish", EVERY, indirect=True)
def test_a_score_that_is_no_number_is_dropped_and_such_a_box_harms_no_other(finish):
    rows = table(np.zeros((4, 2)), (9, 9), [np.nan, 0.9, 0.8, 0.7], np.zeros(4))
    rows[1, 2] = np.nan
    assert_keeps(finish([rows[None]], Rule(0.5), [0]), 0, rows, [1, 2])


@pytest.mark.parametrize("finish", EVERY, indirect=True)
@pytest.mark.parametrize(("iou", "is_agnostic"), [(0.05, False), (0.45, True), (0.7, False), (1, False)])
def test_rotated_boxes_follow_ultralytics(finish, iou, is_agnostic):
    batch_probiou = pytest.importorskip("ultralytics.utils.metrics").batch_probiou
    random, count = np.random.default_rng(0), 300
    rotated = (random.random((count, 5)) * (200, 200, 60, 25, 3) + (0, 0, 4, 4, 0)).astype(np.float32)
    rows = np.c_[hull(rotated), np.linspace(1, 0.1, count), random.integers(0, 2, count)].astype(np.float32)
    overlaps = batch_probiou(rotated, rotated).numpy() * (is_agnostic | (rows[:, 5:] == rows[:, 5]))
    kept = np.flatnonzero(np.triu(overlaps, 1).max(0) < iou)
    order = random.permutation(count)
    final = finish([rows[None, order], rotated[None, order]], Rule(iou, is_agnostic, is_rotated=True), [0])
    assert_keeps(final, 0, rows, kept)
    np.testing.assert_array_equal(final.arrays[3][0, : len(kept)], rotated[kept])
    assert (len(kept) < count) == (iou < 1)


@pytest.mark.parametrize("finish", EVERY[1:], indirect=True)
def test_the_kernel_maps_boxes_to_each_images_pixels_as_the_cpu_does(finish):
    random, canvas = np.random.default_rng(0), Canvas(height=300, width=320, resize="letterbox")
    rows = np.stack(
        [table(random.uniform(-20, 320, (90, 2)), (31.7, 9.3), random.random(90), np.arange(90))] * 3
    )
    placements = [place(*size, canvas) for size in ((1920, 1080), (37, 91), (320, 300))]
    placed, plain = finish([rows], Rule(0.5), [0] * 3, placements), on_cpu.finish([rows], Rule(0.5), [0] * 3)
    assert placed.is_placed and not plain.is_placed
    np.testing.assert_array_equal(placed.arrays[0], to_images(plain.arrays[0], placements))
