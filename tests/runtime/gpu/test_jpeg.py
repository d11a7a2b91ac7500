"""Which files the GPU may decode, and that it decodes them as Pillow does."""

import ctypes
import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from tests.runtime.media import jpeg
from tests.support import noise
from toolkit import BadInput
from toolkit.images.decoding import Encoded, orientation, read_image
from toolkit.images.finding import find_images
from toolkit.images.jpeg import DirectDecoder
from toolkit.package.folder import open_package
from toolkit.runtime.detections import Selection
from toolkit.runtime.gpu import nvjpeg
from toolkit.runtime.gpu.jpeg import JpegDecoder
from toolkit.runtime.gpu.jpeg_check import jpeg_check
from toolkit.runtime.gpu.pixels import on_host, upright
from toolkit.runtime.job import Job, Options
from toolkit.runtime.preparing import Preparer

PHOTO = read_image(find_images(None)[0])[:301, :333]
WHOLE = [
    *(jpeg(PHOTO, subsampling=sampling) for sampling in (0, 1, 2)),
    *(jpeg(PHOTO, orientation=turn) for turn in range(1, 9)),
    jpeg(PHOTO, "L"),
    jpeg(PHOTO, optimize=True, quality=20),
    jpeg(noise(64, 64), quality=100, subsampling=0),
    jpeg(PHOTO, restart_marker_blocks=3),
    jpeg(PHOTO[:2, :3], subsampling=0),
    jpeg(PHOTO) + b"a phone's trailer \xff\xd9",
]
FILE = WHOLE[2]
DAMAGED = [
    FILE[:-3],
    FILE.replace(b"\xff\xdb", b"\xff\xfe", 1),  # a quantization table has become a comment
    FILE[:9000],
    FILE[:9000] + b"\xff\xd9",
    FILE[:5000] + FILE[9000:],
    FILE[:9000] + FILE[5000:],
]
OTHER = [jpeg(PHOTO, progressive=True), jpeg(PHOTO, "CMYK"), jpeg(PHOTO, keep_rgb=True), b"", b"\x89PNG"]


@pytest.fixture(scope="module")
def check():
    return jpeg_check() or pytest.skip("needs a C compiler")


def are_whole(check, files):
    memory, scratch = (ctypes.c_char_p, ctypes.c_size_t), ctypes.create_string_buffer(1 << 20)
    is_whole = ctypes.CFUNCTYPE(ctypes.c_int, *memory, *memory)(check.functions[1])
    return [bool(is_whole(file, len(file), scratch, len(scratch))) for file in files]


def test_only_whole_baseline_files_pass(check):
    assert all(are_whole(check, WHOLE)) and not any(are_whole(check, DAMAGED + OTHER))
    assert [check.header(Encoded("", each)).orientation for each in WHOLE[2:11]] == [1, *range(1, 9)]
    assert not any(check.header(Encoded("", each)) for each in OTHER)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("turn", [None, 1, 6, 256])
@pytest.mark.parametrize("xmp", [b"", b"<x/>", b'<x tiff:Orientation="3"/>'])
def test_the_orientation_is_pillows_however_it_is_stored(check, order, turn, xmp):
    exif = Image.Exif()
    exif.endian = order
    exif.update({271: "A maker", **({274: turn} if turn else {})})
    Image.fromarray(PHOTO).save(content := io.BytesIO(), "JPEG", exif=exif, xmp=xmp)
    file = Encoded("", content.getvalue())
    assert (
        check.header(file).orientation
        == orientation(file)
        == {None: 3 if b"3" in xmp else 1, 6: 6}.get(turn, 1)
    )


def test_no_cut_passes_and_random_damage_is_survived(check):
    file, random = jpeg(PHOTO[:48, :48], optimize=True), np.random.default_rng(0)
    assert not any(are_whole(check, [file[:end] + b"\xff\xd9" for end in range(len(file) - 3)]))
    changed = np.tile(np.frombuffer(file, np.uint8), (5000, 1))
    changed[np.arange(5000), random.integers(0, len(file), 5000)] = random.integers(0, 256, 5000)
    passed = changed[are_whole(check, [each.tobytes() for each in changed])]
    assert 100 < len(passed) < 4000


@pytest.mark.parametrize("picture", [PHOTO, np.zeros((900, 900, 3), np.uint8)], ids=["photo", "flat"])
def test_damage_is_found_in_each_part_of_a_long_scan(check, picture):
    file = jpeg(picture)
    places = range(700, len(file) - 100, len(file) // 200)
    assert are_whole(check, [file]) == [True]
    assert not any(are_whole(check, [file[:at] + b"\xff\x00" * 4 + file[at:] for at in places]))
    assert not any(are_whole(check, [file[:at] + file[at + 900 :] for at in places]))


@pytest.mark.parametrize("index", range(len(WHOLE) + 3))
def test_a_file_that_is_decoded_on_the_cpu_for_the_gpu_has_pillows_pixels(tiny, index):
    file = Encoded("", (WHOLE + OTHER)[index])
    job = Job(file, Options(Selection(0.5), 1, 1))
    Preparer(open_package(tiny).manifest, gpu_resizes=True).on_cpu(job)
    np.testing.assert_array_equal(job.image, read_image(file))


def test_decoding_into_reused_memory_gives_pillows_pixels_and_spares_those_in_use(check):
    decoder, files = DirectDecoder(), [Encoded("", each) for each in WHOLE if each != jpeg(PHOTO, "L")]
    for _ in range(2):
        held = [decoder.decode(file, check.header(file)) for file in files]
        for file, stored in zip(files, held, strict=True):
            np.testing.assert_array_equal(upright(stored, check.header(file).orientation), read_image(file))
        del held


@pytest.mark.parametrize("end", [700, 9000, -5, -2, -1])
def test_a_cut_file_gets_one_message_from_both_cpu_decoders(check, end):
    file = Encoded("a.jpg", FILE[:end])
    for decode in read_image, lambda file: DirectDecoder().decode(file, check.header(file)):
        with pytest.raises(BadInput, match=r"^a.jpg cannot be read as an image \(the file is truncated\)"):
            decode(file)


@pytest.mark.gpu
@pytest.mark.parametrize("backends", [nvjpeg.BACKENDS, nvjpeg.BACKENDS[1:]], ids=["best", "without hardware"])
def test_the_gpu_gives_pillows_pixels_or_leaves_the_file_to_the_cpu(backends, monkeypatch):
    monkeypatch.setattr(nvjpeg, "BACKENDS", backends)
    files = [Encoded("", each) for each in DAMAGED + WHOLE + OTHER]
    with closing(JpegDecoder()) as decoder:
        for decoded in decoder.decode(files), [decoder.decode([file])[0] for file in files]:
            assert [pixels is not None for pixels in decoded] == [file.content in WHOLE for file in files]
            for at, (file, pixels) in enumerate(zip(files, decoded, strict=True)):
                if pixels is not None:
                    error = np.abs(on_host(pixels).astype(int) - read_image(file))
                    assert error.mean() < 0.6, at
