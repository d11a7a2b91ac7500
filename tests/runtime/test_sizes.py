"""A package with several input sizes."""

import shutil

import numpy as np
import pytest

import toolkit
from tests.support import SIZES, TALL, WIDE, assert_finds, backends_of, scene, shaped_scene
from toolkit.measure.sampling import timed_ms
from toolkit.package.folder import open_package

ORDER = [WIDE, TALL, TALL, WIDE, WIDE, WIDE, WIDE, TALL, WIDE, TALL, TALL, TALL, TALL]


def assert_mixed_shapes_keep_their_order(detector):
    images = [shaped_scene(seed, size) for seed, size in enumerate(ORDER)]
    for results in (
        detector(images),
        detector(iter(images)),
        detector.stream(images),
        detector.stream(iter(images)),
    ):
        for seed, found in zip(range(len(ORDER)), results, strict=True):
            assert_finds(found, scene(seed), 2)


def batches_run(detector, monkeypatch):
    """A list that gains the shape of each batch."""
    seen = []
    for part in map(backends_of(detector).at, range(len(detector.sizes))):
        monkeypatch.setattr(part, "run", lambda b, _, run=part.run: seen.append(np.shape(b)[:3]) or run(b))
    return seen


@pytest.mark.parametrize("backend", ["ort", "torch"])
def test_mixed_shapes_keep_their_order(two_sizes, backend):
    with toolkit.load(two_sizes, backend, device="cpu", max_batch=3) as detector:
        assert detector.sizes == SIZES
        assert_mixed_shapes_keep_their_order(detector)


def test_a_call_fills_batches_of_each_size(two_sizes, monkeypatch):
    with toolkit.load(two_sizes, device="cpu", max_batch=3) as detector:
        seen = batches_run(detector, monkeypatch)
        detector([shaped_scene(0, size) for size in ORDER])
        assert seen == [(3, *WIDE), (3, *TALL), (3, *WIDE), (3, *TALL), (1, *TALL)]
        stack = np.stack([shaped_scene(seed, TALL)[::2, ::2] for seed in range(2)])
        for seed, found in enumerate(detector(stack)):
            assert_finds(found, scene(seed))
        assert seen[-1] == (2, *TALL)


def test_an_unreadable_file_keeps_its_place_among_mixed_shapes(two_sizes, shaped_scenes):
    files = sorted(shaped_scenes.iterdir())
    with toolkit.load(two_sizes, device="cpu", max_batch=2) as detector:
        results = list(detector.stream([*files[:2], b"not an image", *files[2:]]))
    assert results.pop(2).error
    for seed, found in zip(range(6), results, strict=True):
        assert_finds(found, scene(seed), 2)


@pytest.mark.parametrize("sizes", [[TALL], TALL, [list(TALL)], "160x96", ["160x96"], iter([TALL])])
def test_load_takes_only_the_sizes_that_are_asked_for(two_sizes, tmp_path, sizes):
    folder = shutil.copytree(two_sizes, tmp_path / "package")
    (folder / "model.fp32.onnx").unlink()
    with toolkit.load(folder, device="cpu", max_batch=1, sizes=sizes) as detector:
        assert detector.sizes == (TALL,)
        assert_finds(detector(shaped_scene(1, TALL))[0], scene(1), 2)


@pytest.mark.parametrize("sizes", [[(96, 96)], [], 640, [WIDE, (8, 8)]])
def test_a_size_that_the_package_lacks_is_refused(two_sizes, sizes):
    with pytest.raises(toolkit.BadInput, match="has 96x160,160x96"):
        toolkit.load(two_sizes, device="cpu", sizes=sizes)


@pytest.fixture(scope="module")
def built(two_sizes, with_engines):
    folder = with_engines(two_sizes, ["fp16"], [1, 2, 3])
    assert [each.matched for each in open_package(folder).manifest.engines("fp16")] == [1, 1]
    return folder


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["trt", "ort", "torch"])
def test_mixed_shapes_keep_their_order_on_the_gpu(built, shaped_scenes, backend, record_property):
    with toolkit.load(built, backend, max_batch=3) as detector:
        calls = [[shaped_scene(0, size)] * batch for size in SIZES for batch in (1, 2, 3)]
        record_property("first_ms", [timed_ms(detector, images) for images in calls])
        record_property("warm_ms", [timed_ms(detector, images) for images in calls])
        assert_mixed_shapes_keep_their_order(detector)
        for seed, found in enumerate(detector.stream(sorted(shaped_scenes.iterdir()) * 50)):
            assert_finds(found, scene(seed % 6), 2)
        for runner in backends_of(detector, 0), backends_of(detector, 1):
            assert runner.at(0).workspace is runner.at(1).workspace
            assert runner.resizes and runner.at(0).has_graphs and runner.at(1).has_graphs
