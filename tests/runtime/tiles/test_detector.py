"""`tile=` through every way of calling a detector."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import toolkit
from tests.runtime.media import jpeg, write_clip
from tests.runtime.test_submit import held, until
from tests.support import SIZE, assert_finds, export_model, patchwork, scene, zoo
from toolkit.images.jpeg import DirectDecoder
from toolkit.images.tiling import Tiling, grid_of
from toolkit.runtime.detections import box_iou

ON_BOTH = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GREY = 114, 114, 114
COLOURS = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def load(folder, device, backend="ort"):
    return toolkit.load(folder, backend, precision="fp32", device=device, max_batch=4)


@pytest.fixture(
    scope="module", params=["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("ort", "trt"))]
)
def detector(request, tiny, with_engines):
    folder = with_engines(tiny, ["fp32"], [2, 4]) if request.param == "trt" else tiny
    with load(folder, "cpu") if request.param == "cpu" else load(folder, "cuda", request.param) as loaded:
        yield loaded


def assert_each_once(found, truth, min_iou=0.85):
    assert len(found) == len(truth.boxes)
    ious = box_iou(truth.boxes, found.boxes)
    assert ious.max(1).min() > min_iou
    assert found.labels[ious.argmax(1)].tolist() == truth.labels


@pytest.mark.parametrize("seed", range(4))
def test_tiles_find_what_the_whole_picture_hides(detector, seed):
    truth = patchwork(seed)
    assert box_iou(truth.boxes, detector(truth.pixels)[0].boxes).max(initial=0) < 0.1
    assert_each_once(detector(truth.pixels, tile=SIZE)[0], truth)


def test_every_kind_of_input_and_of_call_gives_the_same(detector, tmp_path):
    truth, options = patchwork(7), {"tile": (SIZE, SIZE), "overlap": 0.3}
    (path := tmp_path / "large.jpg").write_bytes(content := jpeg(truth.pixels, subsampling="4:4:4"))
    with_alpha = np.dstack([truth.pixels, truth.pixels[..., :1]])
    tensor = torch.from_numpy(truth.pixels).to(detector.device)
    inputs = [content, path, Image.fromarray(truth.pixels), with_alpha[..., :3], tensor]
    results = [*detector(inputs, **options), *detector(iter(inputs), **options)]
    results += [*detector.stream(inputs, **options), *detector.stream(iter(inputs), **options)]
    results += [each.result() for each in [detector.submit(each, **options) for each in inputs]]
    results += detector(truth.pixels[..., ::-1].copy(), bgr=True, **options)
    assert len(results) == 26
    for found in results:
        assert_each_once(found, truth)
    red = detector(truth.pixels, classes="red", **options)[0]
    assert red.labels.tolist() == [0] * truth.labels.count(0)


def test_a_watched_video_is_tiled(detector, tmp_path):
    clip = write_clip(tmp_path / "large.mp4", [patchwork(seed).pixels for seed in range(3)])
    pairs = list(detector.watch([clip], tile=SIZE))
    assert [frame.array().shape for frame, _ in pairs] == [patchwork(0).pixels.shape] * 3
    for frame, found in pairs:
        assert_each_once(found, patchwork(frame.index), min_iou=0.75)


def test_a_picture_that_fits_one_tile_is_left_alone(detector):
    before = detector.stats().done
    (tiled,), (plain,) = detector(scene(1).pixels, tile=200), detector(scene(1).pixels)
    np.testing.assert_array_equal(tiled.boxes, plain.boxes)
    assert detector.stats().done == before + 2


def test_a_picture_too_wide_for_the_gpus_resizer_is_tiled(detector):
    pixels = np.full((SIZE, 17_000, 3), 114, np.uint8)
    pixels[:, -SIZE:] = scene(2).pixels
    (found,) = detector(pixels, tile=SIZE, overlap=0)
    found.boxes[:, ::2] -= 17_000 - SIZE
    assert_finds(found, scene(2))


@pytest.mark.gpu
def test_a_jpeg_of_many_megapixels_is_decoded_on_the_gpu_for_its_tiles(tiny, monkeypatch):
    pixels, truth = np.full((3400, 4200, 3), 114, np.uint8), patchwork(0)
    pixels[:420, :700] = truth.pixels
    content = jpeg(pixels, subsampling="4:4:4")
    with load(tiny, "cuda") as detector:
        with pytest.raises(toolkit.BadInput):
            detector(content[: len(content) // 2], tile=SIZE)
        monkeypatch.delattr(DirectDecoder, "decode")  # the CPU's
        assert_each_once(detector(content, tile=SIZE)[0], truth)


def test_an_unreadable_picture_raises_in_a_call_and_keeps_its_place_in_a_stream(detector):
    inputs = [jpeg(patchwork(0).pixels)[:3000], patchwork(1).pixels]
    with pytest.raises(toolkit.BadInput):
        detector(inputs, tile=SIZE)
    unread, found = detector.stream(inputs, tile=SIZE)
    assert unread.error
    assert_each_once(found, patchwork(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 0}, "tile is 0"),
        ({"tile": 96.5}, "whole pixels"),
        ({"tile": "640"}, "whole pixels"),
        ({"tile": (96, 96, 3)}, r"\(height, width\)"),
        ({"tile": 96, "overlap": 20}, "from 0 to 0.75"),
        ({"tile": 96, "overlap": float("nan")}, "overlap is nan"),
        ({"overlap": 0.5}, "Give tile too"),
        ({"tile": 16, "overlap": 0.75}, "the limit is 50,000"),
    ],
)
def test_bad_options_are_refused(detector, options, message):
    pixels = np.zeros((1000, 1000, 3), np.uint8)
    with pytest.raises(toolkit.BadInput, match=message):
        detector(pixels, **options)
    with pytest.raises(toolkit.BadInput, match=message):
        detector.submit(pixels, **options).result()


def test_tiles_share_batches_with_other_requests_and_count_as_one_in_the_queue(tiny):
    detector, gate, _ = held(tiny)
    wide = np.hstack([scene(1).pixels, scene(2).pixels])
    tiled, cancelled = (detector.submit(wide, tile=SIZE, overlap=0) for _ in range(2))
    until(lambda: sum(map(len, detector._scheduler.queue._ready)) == 6)
    plain = detector.submit(scene(3).pixels)
    assert detector.stats().waiting == 3
    assert cancelled.cancel()
    gate.open.set()
    assert len(tiled.result()) == 4
    assert_finds(plain.result(), scene(3))
    detector.close()
    assert (sum(gate.sizes), len(gate.sizes), detector.stats().waiting) == (5, 3, 0)


def test_a_futures_callback_may_call_with_tiles(tiny):
    detector, gate, first = held(tiny)
    results = []
    first.add_done_callback(lambda _: results.extend(detector(patchwork(0).pixels, tile=SIZE)))
    gate.open.set()
    until(lambda: results)
    assert_each_once(results[0], patchwork(0))
    detector.close()


def test_tiles_are_fitted_only_as_they_run(tiny):
    pixels, tiling = np.zeros((500, 500, 3), np.uint8), Tiling((16, 16), 0)
    with load(tiny, "cpu") as detector:
        tracemalloc.start()
        detector(pixels, tile=tiling.size, overlap=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < grid_of(500, 500, tiling).count * SIZE * SIZE * 3 / 5


@pytest.fixture(scope="module")
def extents(tmp_path_factory, scenes):
    model, folder = zoo("Extents"), tmp_path_factory.mktemp("extents")
    return export_model(model, folder, scenes, ["fp32"], head="yolov8-seg").folder


@pytest.mark.parametrize("device", ON_BOTH)
@pytest.mark.parametrize("seed", range(4))
def test_discs_of_any_size_come_back_once_with_their_whole_masks(extents, device, seed):
    """One is smaller than a tile's overlap, one is smaller than a tile, and one is far larger."""
    random, picture = np.random.default_rng(seed), Image.new("RGB", (700, 400), GREY)
    for colour, left, side in zip(COLOURS, (5, 100, 300), (16, 70, 260), strict=True):
        x, y = left + random.integers(70), random.integers(400 - side)
        ImageDraw.Draw(picture).ellipse((x, y, x + side, y + side), colour)
    with load(extents, device) as detector:
        (found,) = detector(picture, 0.01, tile=SIZE)
    assert sorted(found.labels) == [0, 1, 2]
    for box, mask, label in zip(found.boxes, found.masks, found.labels, strict=True):
        wanted = (np.asarray(picture) == COLOURS[label]).all(2)
        np.testing.assert_allclose(
            box, Image.fromarray(wanted).getbbox(), atol=1 + len(mask) / SIZE * (label == 2)
        )
        assert (mask & wanted).sum() / (mask | wanted).sum() > 0.85


@pytest.mark.parametrize("device", ON_BOTH)
@pytest.mark.parametrize("task", ["seg", "pose", "obb"])
def test_masks_keypoints_and_rotated_boxes_move_with_their_boxes(task_package, task, device):
    # Each square lies whole in some tile, since the model for rotated boxes is right only about squares.
    truth, options = patchwork(3), {"tile": SIZE, "overlap": 0.4}
    with load(task_package(task), device) as detector:
        (found,), (empty,) = (detector(each, **options) for each in (truth.pixels, 0 * truth.pixels))
    assert_each_once(found, truth)
    assert vars(empty).keys() == vars(found).keys()
    if task == "seg":
        outlines = [Image.fromarray(mask).getbbox() for mask in found.masks]
        np.testing.assert_allclose(outlines, found.boxes, atol=2)
    elif task == "pose":
        np.testing.assert_allclose(found.keypoints[:, 0, :2], found.boxes[:, :2], atol=2)
    else:
        centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
        np.testing.assert_allclose(found.rotated[:, :2], centres, atol=1)
