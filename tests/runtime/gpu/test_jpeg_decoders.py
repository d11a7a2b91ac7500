"""The threads around nvJPEG, with Pillow in its place. test_jpeg.py runs the real decoder."""

import ctypes
import io
import os
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.runtime.gpu.emulation import HostStream
from tests.runtime.gpu.host import call_back, called_from_c, slabs_on_host
from tests.runtime.gpu.test_jpeg import DAMAGED, FILE, OTHER, PHOTO, WHOLE
from tests.runtime.media import jpeg as as_jpeg
from toolkit.images.decoding import Encoded, read_image
from toolkit.runtime.gpu import cuda, jpeg, native, nvjpeg
from toolkit.runtime.gpu.calls import address_of

LARGE = as_jpeg(PHOTO.repeat(4, 0).repeat(4, 1))  # more than the first guess for a path holds


@pytest.fixture
def host(monkeypatch):
    if not native.library(jpeg.SOURCE):
        pytest.skip("needs a C compiler")
    stream, parsed, seen = HostStream(), {}, SimpleNamespace(most_at_once=0, pause_s=0)

    def parse(_, content, size, __, ___, ____):
        parsed[threading.get_ident()] = ctypes.string_at(content, size)

    def decode(_, __, ___, image, ____):
        time.sleep(seen.pause_s)
        seen.most_at_once = max(seen.most_at_once, len(parsed))
        try:
            rgb = Image.open(io.BytesIO(parsed.pop(threading.get_ident()))).convert("RGB").tobytes()
        except OSError:
            return 1
        ctypes.memmove(ctypes.c_uint64.from_address(image).value, rgb, len(rgb))

    succeed = called_from_c(lambda: 0)
    steps = [called_from_c(parse), succeed, succeed, called_from_c(decode), succeed, succeed]
    call_back(monkeypatch, lambda *_: 0)
    stream.close = lambda: None
    monkeypatch.setattr(cuda, "Stream", lambda gpu: stream)
    monkeypatch.setattr(cuda, "context", nullcontext)
    slabs_on_host(monkeypatch, stream, 16 << 20)
    monkeypatch.setattr(nvjpeg, "library", lambda: None)
    monkeypatch.setattr(nvjpeg, "open_library", lambda _: None)
    monkeypatch.setattr(nvjpeg, "open_decoder", lambda *_: array("q", [*[0] * 8, *map(address_of, steps)]))
    before = set(threading.enumerate())
    with closing(jpeg.JpegDecoder()) as seen.decoder:
        seen.blocks, seen.most_at_once = stream.blocks, 0
        yield seen
    assert set(threading.enumerate()) <= before


def in_turn(decoder, files, max_pixels=10**9):
    return decoder.decode(files, max_pixels)


def started(decoder, files, max_pixels=10**9, workers=8, is_urgent=True):
    keys = {at for at, file in enumerate(files) if decoder.start(file, at, max_pixels, workers, is_urgent)}
    done = {}
    while len(done) < len(keys):
        done.update(decoder.finished())
    return list(map(done.get, range(len(files))))


def assert_pixels(decoded, expected):
    assert [each is not None for each in decoded] == [each is not None for each in expected]
    for image, content in zip(decoded, expected, strict=True):
        if content is not None:
            low, size = image.span()
            got = np.ndarray(
                image.shape, np.uint8, ctypes.string_at(low, size), image.address - low, image.strides
            )
            np.testing.assert_array_equal(got, read_image(Encoded("", content)))


@pytest.mark.parametrize("way", [in_turn, started])
def test_whole_files_are_decoded_upright_and_the_rest_are_left(host, tmp_path, way):
    contents = [*DAMAGED, LARGE, *WHOLE, *OTHER]
    for at, content in enumerate(contents):
        (tmp_path / f"é{at}").write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / f"é{at}" for at in range(len(contents))]
    odd = [*(tmp_path / name for name in ("absent", "pipe", "é7\0", ".")), PHOTO]
    expected = [each if each in (LARGE, *WHOLE) else None for each in contents]
    assert_pixels(way(host.decoder, paths + odd), expected + [None] * len(odd))
    assert_pixels(way(host.decoder, [Encoded("", each) for each in contents]), expected)
    limited = way(host.decoder, [paths[len(DAMAGED)], Encoded("", LARGE), Encoded("", FILE)], PHOTO.size // 3)
    assert_pixels(limited, [None, None, FILE])


@pytest.mark.parametrize("workers", [1, 3])
def test_so_many_workers_decode_a_streams_files_at_once(host, workers):
    host.pause_s = 0.01
    assert_pixels(
        started(host.decoder, [Encoded("", FILE)] * 11, workers=workers, is_urgent=False), [FILE] * 11
    )
    assert host.most_at_once == workers


def test_callers_get_their_own_pixels_in_memory_that_is_used_again(host):
    def call(seed):
        contents = [WHOLE[(seed + at) % len(WHOLE)] for at in range(1 + seed % 4)]
        assert_pixels(host.decoder.decode([Encoded("", each) for each in contents]), contents)

    before = len(host.blocks)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(200)))
    assert len(host.blocks) == before


def test_a_call_goes_before_the_files_of_a_stream(host):
    host.pause_s, file = 0.02, Encoded("", FILE)
    for key in range(30):
        host.decoder.start(file, key, 10**9, workers=1, is_urgent=True)
    assert_pixels(host.decoder.decode([file] * 3), [FILE] * 3)
    done = host.decoder.finished()
    assert len(done) < 30
    while len(done) < 30:
        done += host.decoder.finished()
