"""Files that once ended a job, took gigabytes, or gave a wrong result without a word."""

import io
import json
import struct
import subprocess
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

import toolkit
from tests.support import assert_finds, python, scene, wtk
from toolkit.images import decoding
from toolkit.images.admission import Turnstile
from toolkit.images.decoding import Encoded, read_image, upright_size
from toolkit.runtime.scheduling import queue

PIXELS = scene(0).pixels[:64]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(*tags):
    """Each as its number, type, count and four bytes."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


def flat_webp(side):
    """Lossless and of one colour, which takes 34 bytes at any size."""
    small = saved(Image.new("RGB", (1, 1)), "WEBP", lossless=True)
    return small[:21] + struct.pack("<I", (side - 1) * (1 + (1 << 14))) + small[25:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "tags",
    [
        [(274, 3, 1, b"\6"), (282, 2, 3, b"72")],
        [(274, 3, 1, b"\6"), (34665, 4, 1, b"\xff\xff")],
        [(274, 3, 2, b"\6\0\6")],
        [(274, 2, 2, b"6")],
    ],
)
def test_a_picture_with_an_odd_tag_is_read_upright(kind, tags):
    content = saved(
        Image.fromarray(np.rot90(PIXELS)), kind, exif=exif(*tags), quality=100, subsampling=0, lossless=True
    )
    np.testing.assert_allclose(read_image(Encoded("a", content)), PIXELS, atol=5)


@pytest.mark.parametrize("kind", decoding.FORMATS)
def test_damage_gives_a_picture_or_an_error_that_names_the_file(kind):
    content, random, errors = saved(Image.fromarray(PIXELS), kind), np.random.default_rng(0), 0
    for _ in range(100):
        changed = bytearray(content)
        changed[random.integers(min(200, len(content)))] = random.integers(256)
        try:
            assert read_image(Encoded("upload", bytes(changed))).shape[2] == 3
        except toolkit.BadInput as error:
            errors += str(error).startswith("upload ")
    assert errors


def test_whatever_a_decoder_raises_is_that_images_error(monkeypatch):
    content = saved(Image.fromarray(PIXELS), "TIFF")
    monkeypatch.setattr(TiffImagePlugin.TiffImageFile, "load", lambda self: {}["tag"])
    with pytest.raises(toolkit.BadInput, match=r"a\.tif cannot be read"):
        read_image(Encoded("a.tif", content))


@pytest.mark.parametrize("kind", ["EPS", "TGA", "ICO", "PCX"])
def test_other_formats_are_refused_and_start_no_program(monkeypatch, kind):
    content = saved(Image.fromarray(PIXELS), kind)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a program was started"))
    with pytest.raises(toolkit.BadInput, match="wtk reads JPEG"):
        read_image(Encoded("a.jpg", content))


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_read_and_other_pictures_in_a_folder_are_named(tiny, tmp_path, orientation):
    pillow_heif = pytest.importorskip("pillow_heif")
    (tags := Image.Exif())[274] = orientation
    stored = Image.fromarray(np.rot90(PIXELS, orientation > 1))
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(
        tmp_path / "a.HEIC", quality=-1, chroma=444, exif=tags.tobytes()
    )
    np.testing.assert_allclose(read_image(tmp_path / "a.HEIC"), PIXELS, atol=3)
    assert upright_size(tmp_path / "a.HEIC") == (96, 64)
    for name, kind in ("b.CR2", "TIFF"), ("c", "PNG"), ("d.jpg_large", "JPEG"):
        (tmp_path / name).write_bytes(saved(stored, kind))
    (tmp_path / "notes").write_text("no picture")
    command = "detect", tiny, tmp_path, "--json", "--device", "cpu"
    result = wtk(*command)
    assert {row["file_name"] for row in json.loads(result.stdout)} == {"a.HEIC"}
    assert "3 pictures" in result.stderr and "not be read: b.CR2, c, d.jpg_large." in result.stderr
    assert wtk(*command, "--strict").exit_code == 1


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize(("low", "high"), [(320, 3700), (51300, 52100)])
def test_16_bits_that_would_be_flat_in_8_are_refused_despite_a_hot_pixel(kind, low, high):
    values = np.full((128, 128), low, np.uint16)
    values[10:20, 10:20], values[0, 0] = high, 65535
    with pytest.raises(toolkit.BadInput, match=r"16 bits.*flat.*Scale its values"):
        read_image(Encoded("a", saved(Image.fromarray(values), kind)))


def test_an_empty_border_does_not_hide_a_flat_image():
    values = np.random.default_rng(0).integers(29_000, 29_400, (128, 128), np.uint16)
    values[0] = 0
    with pytest.raises(toolkit.BadInput, match=r"flat.*from 29,000 to 29,399"):
        read_image(Encoded("a", saved(Image.fromarray(values), "PNG")))


def test_planes_of_16_bits_are_refused_and_not_scrambled():
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 2, 257: 2, 258: (16, 16, 16), 259: 1, 262: 2, 277: 3, 278: 2, 284: 2})
    tags.update({273: (0, 8, 16), 279: (8, 8, 8)})
    tags.save(file := io.BytesIO())
    with pytest.raises(toolkit.BadInput, match="plane of 16 bits"):
        read_image(Encoded("a", file.getvalue() + bytes(range(24))))


def test_a_resolution_stored_as_text_does_not_spoil_a_jpeg():
    entries = (274, 3, 1, b"\3"), (282, 2, 2, b"7"), (296, 3, 1, b"\2")
    exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(struct.pack("<HHI4s", *each) for each in entries)
    clean = saved(Image.fromarray(PIXELS), "JPEG")
    odd = clean[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 6) + exif + bytes(4) + clean[2:]
    np.testing.assert_array_equal(read_image(Encoded("a", odd)), read_image(Encoded("a", clean))[::-1, ::-1])


def test_so_is_colour_but_not_a_dim_picture_that_was_widened():
    def png(values):
        header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
        chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
        framed = (
            struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
        )
        return Encoded("a", b"\x89PNG\r\n\x1a\n" + b"".join(framed))

    np.testing.assert_array_equal(read_image(png(PIXELS * np.uint16(257))), PIXELS)
    with pytest.raises(toolkit.BadInput, match="nearly flat"):
        read_image(png(PIXELS * np.uint16(16)))
    dim = Image.fromarray(PIXELS[..., 0] // 16 * np.uint16(257))
    np.testing.assert_array_equal(read_image(Encoded("a", saved(dim, "PNG")))[..., 0], PIXELS[..., 0] // 16)


def test_each_way_in_refuses_from_the_header(tiny):
    thin, fits, over = (saved(Image.new("L", size), "PNG") for size in ((1, 70_000), (500, 500), (501, 500)))
    with toolkit.load(tiny, device="cpu", max_batch=1, max_pixels=250_000) as detector:
        assert not len(detector(fits)[0])
        for image, complaint in (
            (thin, "a side may have"),
            (over[:80], "over 0.25 million"),
            (flat_webp(13000), "million"),
        ):
            assert complaint in str(detector.submit(image).exception())
            assert complaint in next(detector.stream([image])).error
        with pytest.raises(toolkit.BadInput, match=r"over 0\.25 million"):
            detector(Image.open(io.BytesIO(over)))
        with pytest.raises(toolkit.BadInput, match="a side may have"):
            detector(np.zeros((70_000, 1, 3), np.uint8))
    with pytest.raises(toolkit.BadInput, match="MAX_IMAGE_PIXELS"):
        toolkit.load(tiny, device="cpu", max_pixels=10**9)


def test_a_gate_keeps_the_order_and_the_bound():
    gate, entered = Turnstile(10), []

    def enter(pixels):
        with gate.holding(pixels):
            entered.append(pixels)

    with gate.holding(6):
        threads = [threading.Thread(target=enter, args=(pixels,)) for pixels in (99, 1)]
        for count, thread in enumerate(threads, 1):
            thread.start()
            while len(gate._waiting) < count:
                time.sleep(0.001)
        assert not entered
    for thread in threads:
        thread.join()
    assert entered == [99, 1]


def test_large_files_fill_their_share_of_the_queue_and_a_small_request_passes_them(tiny, monkeypatch):
    real, release = decoding._decode, threading.Event()
    monkeypatch.setattr(
        decoding, "_decode", lambda image, name: (image.width < 999 or release.wait()) and real(image, name)
    )
    monkeypatch.setattr(queue, "MAX_QUEUE_BYTES", 12 << 20)
    large = saved(Image.new("1", (4000, 3500)), "PNG").ljust(1 << 20, b"\0")
    with toolkit.load(tiny, device="cpu", max_batch=1) as detector:
        try:
            futures = [detector.submit(large) for _ in range(12)]
            with pytest.raises(toolkit.Overloaded, match="12 MB of large files"):
                detector.submit(large)
            assert_finds(detector.submit(saved(Image.fromarray(scene(1).pixels), "PNG")).result(30), scene(1))
            assert not any(future.done() for future in futures) and futures[-1].cancel()
            futures[-1] = detector.submit(large)
        finally:
            release.set()
        assert [len(future.result()) for future in futures] == [0] * 12


UNDER_A_CAP = """
import resource, sys, psutil, toolkit
from concurrent.futures import ThreadPoolExecutor
bomb = open(sys.argv[2], "rb").read()
detector = toolkit.load(sys.argv[1], "ort", device="cpu", max_batch=1, max_pixels=36_000_000)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(detector, [sys.argv[3]] * 40)), detector.submit(sys.argv[3]).result()
    # One such image takes 0.6 GB.
    resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + (1000 << 20)] * 2)
    futures = [detector.submit(bomb) for _ in range(3)]
    results = [*pool.map(lambda _: detector(bomb)[0], range(4)), *(each.result() for each in futures)]
print(len(results))
"""


@pytest.mark.slow
def test_many_tiny_files_of_huge_pictures_run_under_a_cap_on_memory(tiny, scenes, tmp_path):
    (tmp_path / "a.webp").write_bytes(flat_webp(6000))
    out, err = python("-c", UNDER_A_CAP, tiny, tmp_path / "a.webp", scenes / "0.png").communicate()
    assert out == "7\n", err
