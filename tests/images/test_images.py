import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.support import scene
from toolkit.images.decoding import read_image, upright_size
from toolkit.images.finding import find_images

PIXELS = scene(0).pixels[:64]


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGBA", "a.png"), ("P", "a.gif"), ("P", "a.png"), ("CMYK", "a.tiff"), ("CMYK", "a.jpg")],
)
def test_colour_modes_come_out_as_the_same_rgb(tmp_path, mode, name):
    image = Image.fromarray(PIXELS)
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, quality=100)
    np.testing.assert_allclose(read_image(tmp_path / name), PIXELS, atol=3)


@pytest.mark.parametrize(("scale", "name"), [(1, "a.png"), (257, "a.png"), (257, "a.tif"), (257, "a.pgm")])
def test_grey_of_8_and_16_bits_keeps_its_shades(tmp_path, scale, name):
    shades = np.arange(256).reshape(16, 16)
    Image.fromarray((shades * scale).astype(np.uint8 if scale == 1 else np.uint16)).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([shades] * 3))


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(PIXELS, turns)).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    for given in (tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg")):
        np.testing.assert_allclose(read_image(given), PIXELS, atol=5)
    assert upright_size(tmp_path / "a.jpg") == (96, 64)


def test_a_turned_grey_tiff_is_not_scrambled(tmp_path):
    exif, grey = Image.Exif(), PIXELS[..., 0]
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "a.tif", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[..., 1], grey)


def test_a_folder_as_people_have_it(tmp_path):
    wanted = ["A.JPG", "b/c/ünï 猫.Png"]
    for name in [*wanted, "._A.JPG", ".cache/x.jpg", "notes.txt", "Thumbs.db", "folder.jpg/x.xml"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(tmp_path / name, "png")
    assert find_images(tmp_path) == [tmp_path / name for name in wanted]
    np.testing.assert_array_equal(read_image(tmp_path / wanted[1]), PIXELS)


@pytest.mark.parametrize("kept", [0, 10, 700])
def test_a_corrupt_image_is_named(tmp_path, kept):
    Image.fromarray(PIXELS).save(tmp_path / "bad.jpg")
    (tmp_path / "bad.jpg").write_bytes((tmp_path / "bad.jpg").read_bytes()[:kept])
    with pytest.raises(toolkit.BadInput, match=r"bad.jpg cannot be read"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_100, 100_000])
def test_an_absurd_size_is_refused_from_the_header_alone(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(toolkit.BadInput, match=r"huge.png has over 120 million pixels"):
        read_image(tmp_path / "huge.png")


def test_memory_does_not_grow_with_the_number_of_images(tiny, scenes):
    def peak(count):
        tracemalloc.start()
        assert len(detector([scenes / "0.png"] * count)) == count
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with toolkit.load(tiny, device="cpu", max_batch=2) as detector:
        assert peak(220) - peak(20) < 200 * PIXELS.nbytes / 10


@pytest.mark.parametrize("suffix", ["tif", "jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_upright_size_is_that_of_the_decoded_image(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = orientation
    Image.new("RGB", (40, 24)).save(path, exif=exif)
    assert upright_size(path) == read_image(path).shape[1::-1] == ((24, 40) if orientation > 4 else (40, 24))


def test_an_image_of_several_strips_is_read_whole():
    pixels = np.random.default_rng(0).integers(256, size=(2101, 4000, 3), dtype=np.uint8)
    np.testing.assert_array_equal(read_image(Image.fromarray(pixels)), pixels)
