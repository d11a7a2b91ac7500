"""The resizing kernel against Pillow. It is compiled here for the CPU; test_gpu.py runs the PTX."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.runtime.gpu.emulation import HostStream, emulate
from tests.runtime.gpu.host import at_once
from tests.support import SIZE, fitted, layouts, noise
from toolkit.package.folder import open_package
from toolkit.package.literals import FILTERS
from toolkit.package.manifest import Canvas
from toolkit.runtime import Detector
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.gpu import kernels, resizing, uploading
from toolkit.runtime.gpu.pixels import DevicePixels, cropped, upright
from toolkit.runtime.scheduling.lane import Lane
from toolkit.system.files import sha256


@pytest.fixture(scope="module")
def resize():
    def run(images, canvas):
        stream = HostStream()
        device = np.zeros((len(images) + 1, canvas.height, canvas.width, 3), np.uint8)
        uploader = uploading.Uploader(stream, device.copy(), resizing.room_bytes(canvas))
        try:
            at_once(resizing.Resizer(stream, canvas, uploader).send, images, device.ctypes.data, 0)
        finally:
            uploader.close()
        assert not device[-1].any()
        return device[:-1]

    with pytest.MonkeyPatch.context() as patch:
        run.copies = emulate(patch)
        yield run


def assert_as_pillow(resize, images, canvas):
    np.testing.assert_array_equal(resize(images, canvas), [fitted(image, canvas) for image in images])


@pytest.mark.parametrize("name", ["resize", "nms", "nv12", "prototypes"])
def test_the_ptx_is_that_of_the_source(name):
    heading = (kernels.FOLDER / f"{name}.ptx").read_text().splitlines()[0]
    assert sha256(kernels.FOLDER / f"{name}.cu") in heading, "run scripts/make-kernels"


sides = st.one_of(st.integers(1, 9), st.integers(1, 700))
canvases = st.builds(
    Canvas,
    height=st.integers(1, 150),
    width=st.integers(1, 150),
    resize=st.sampled_from(["letterbox", "stretch"]),
    filter=st.sampled_from(FILTERS),
    masked=st.booleans(),
    centred=st.booleans(),
    bounds=st.sampled_from([(), ((40, 90), (90, 40))]),
)


@settings(deadline=None, max_examples=500)
@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=3), canvases)
def test_any_size_and_filter_gives_the_cpus_bytes(resize, shapes, canvas):
    images = [noise(*shape, seed) for seed, shape in enumerate(shapes)]
    assert_as_pillow(resize, [*images, noise(5, 7) | 255], canvas)


@pytest.mark.parametrize("kind", ["bilinear", "opencv-linear"])
@pytest.mark.parametrize("shape", [(40, 56), (33, 91)])
def test_any_layout_in_memory_gives_the_same(resize, shape, kind):
    assert_as_pillow(
        resize, layouts(noise(*shape)), Canvas(height=40, width=56, resize="letterbox", filter=kind)
    )


@pytest.mark.parametrize("kind", FILTERS)
def test_the_longest_side_fits_the_tables_of_weights(resize, kind):
    images = [noise(9, resizing.MAX_SIDE, seed) for seed in range(2)]
    assert_as_pillow(resize, images, Canvas(height=8, width=640, resize="stretch", filter=kind))


def test_pixels_on_the_device_are_turned_as_pillow_turns_them_and_mix_with_the_hosts(resize):
    canvas, stored = Canvas(height=40, width=56, resize="letterbox"), noise(33, 91)
    held, images, expected = DevicePixels(stored.ctypes.data, stored.shape, stored.strides, stored), [], []
    for orientation in list(range(1, 9)) * 2:  # more than one launch takes
        (picture := Image.fromarray(stored)).getexif()[274] = orientation
        images += [upright(held, orientation), upright(stored, orientation)]
        expected += [fitted(np.asarray(ImageOps.exif_transpose(picture)), canvas)] * 2
    np.testing.assert_array_equal(resize(images, canvas), expected)


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2], [0, 2], [2, 1, 0]])
def test_a_stack_on_the_device_with_the_canvass_size_arrives_in_its_order(resize, order):
    stack = np.stack([noise(40, 56, seed) for seed in range(3)])
    images = [DevicePixels(stack[at].ctypes.data, stack[at].shape, stack[at].strides, stack) for at in order]
    np.testing.assert_array_equal(
        resize(images, Canvas(height=40, width=56, resize="letterbox")), stack[order]
    )


def test_neighbours_in_memory_with_other_owners_are_not_copied_as_one(resize):
    stack = np.stack([noise(40, 56, seed) for seed in range(2)])
    resize.copies.names.clear()
    images = [DevicePixels(each.ctypes.data, each.shape, each.strides, each) for each in stack]
    np.testing.assert_array_equal(resize(images, Canvas(height=40, width=56, resize="letterbox")), stack)
    assert "cuMemcpyDtoDAsync" not in resize.copies.names


def test_a_region_of_pixels_on_the_device_is_a_view(resize):
    canvas, stored = Canvas(height=40, width=56, resize="letterbox"), noise(70, 91)
    held = upright(DevicePixels(stored.ctypes.data, stored.shape, stored.strides, stored), 6)
    expected = fitted(np.ascontiguousarray(np.rot90(stored, -1)[20:, 5:33]), canvas)
    np.testing.assert_array_equal(resize([cropped(held, (5, 20, 33, 999))], canvas), [expected])


def test_frames_that_overflow_the_room_go_in_turns(resize):
    shapes = [(2160, 3840), (1080, 1920), (1080, 1920), (2160, 3840), (682, 16384), (1080, 1920)]
    images = [noise(*shape, seed) for seed, shape in enumerate(shapes)]
    assert all(map(resizing.can_resize, images))
    assert_as_pillow(resize, images, Canvas(height=320, width=320, resize="letterbox"))


@pytest.mark.parametrize("shape", [(0, 9, 3), (9, 9), (9, 9, 4), (9, 16385, 3), (4000, 4000, 3)])
def test_other_arrays_are_left_to_the_cpu(shape):
    assert not resizing.can_resize(np.empty(shape, np.uint8))
    assert not resizing.can_resize(np.empty((9, 9, 3), np.float32))


class Recorder(Backend):
    """Notes the width and the first byte of what a backend that resizes is handed."""

    resizes = True

    def __init__(self):
        super().__init__()
        self.seen = []

    def run(self, batch, order):
        self.seen += [(image.shape[1], image[0, 0, 0]) for image in batch]
        count = len(batch)
        return (
            np.zeros((count, 1, 4), np.float32),
            np.zeros((count, 1), np.float32),
            np.zeros((count, 1), np.int32),
        )

    def close(self):
        pass


def handed_over(tiny, images, streaming=False):
    runner, manifest = Recorder(), open_package(tiny).manifest
    detector = Detector(
        [Lane(Backends(manifest, lambda _: runner), range(1, 5))],
        manifest,
        backend="trt",
        precision="fp16",
        device="cuda",
        max_batch=4,
    )
    list(detector.stream(images) if streaming else detector(images))
    return runner.seen


@pytest.mark.parametrize("streaming", [False, True])
def test_arrays_and_files_are_resized_on_the_gpu_unless_they_are_full_of_gaps(tiny, tmp_path, streaming):
    def widths(images):
        return [width for width, _ in handed_over(tiny, images, streaming)]

    frame = noise(150, 200)
    assert widths(frame) == [200] and widths(np.stack([frame] * 2)) == [200] * 2
    assert widths(layouts(frame)) == [200] * 7 and widths([frame[:, ::2]]) == [SIZE]
    Image.fromarray(frame).save(tmp_path / "a.jpg")
    assert widths(iter([frame, Image.fromarray(frame), tmp_path / "a.jpg"])) == [200] * 3


def test_a_generator_may_reuse_its_buffer(tiny):
    def camera():
        frame = noise(200, 200)
        for value in range(6):
            frame[:] = value
            yield frame

    assert [value for _, value in handed_over(tiny, camera())] == list(range(6))
