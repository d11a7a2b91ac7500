"""What surrounds NVDEC, with FFmpeg in the driver's place. test_video.py runs the real decoder."""

import ctypes
import struct
from collections import defaultdict
from contextlib import closing, nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.gpu.emulation import HostStream, launch_kernel
from tests.runtime.gpu.host import call_back, called_from_c, slabs_on_host
from tests.runtime.media import large, write_clip
from toolkit.measure.footage import read_footage
from toolkit.runtime.cameras.channel import Channel
from toolkit.runtime.cameras.feed import Feed, TimedPacket, decode_together
from toolkit.runtime.gpu import calls, cuda, memory, native, nvdec
from toolkit.runtime.video.bitstream import StartCodes
from toolkit.runtime.video.on_gpu import VideoDecoder
from toolkit.runtime.video.opening import open_video

av = pytest.importorskip("av")

PITCH = 512


def read(form, address):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


def write(form, address, *values):
    ctypes.memmove(address, struct.pack(form, *values), struct.calcsize(form))


def stand_in():
    state, callback = SimpleNamespace(open=0), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_char_p)

    def create_parser(parser, options):
        number, state.video, *callbacks = read("i36x4q", options)
        state.on_format, _, state.on_due = map(callback, callbacks)
        state.codec = av.CodecContext.create({v: k for k, v in nvdec.CODECS.items()}[number], "r")
        create(parser, options)

    def parse(_, address):
        _, size, content, number = read("4q", address)
        if packet := av.Packet(ctypes.string_at(content, size)) if size else None:
            packet.pts = number
        for frame in state.codec.decode(packet):
            sides, planes = (frame.width, frame.height), frame.reformat(format="nv12").to_ndarray()
            state.surface = np.pad(planes, [(0, 0), (0, PITCH - frame.width)])
            state.on_format(state.video, struct.pack("12x4B7i", 1, 0, 0, 4, *sides, 0, 0, *sides, 1))
            state.on_due(state.video, struct.pack("4iq", 0, 1, 0, 0, frame.pts))

    def map_frame(_, __, address, pitch, ___):
        write("q", address, state.surface.ctypes.data)
        write("i", pitch, PITCH)

    def create(handle, _):
        state.open += 1
        write("q", handle, 1)

    def destroy(_):
        state.open -= 1

    functions = defaultdict(lambda: lambda _, __: 0, CreateVideoParser=create_parser, ParseVideoData=parse)
    functions.update(MapVideoFrame64=map_frame, CreateDecoder=create)
    functions.update(DestroyDecoder=destroy, DestroyVideoParser=destroy)
    vars(state).update({f"cuvid{name}": called_from_c(functions[name]) for name in nvdec._FUNCTIONS})
    return state


@pytest.fixture
def host(monkeypatch):
    if not native.library(nvdec.SOURCE):
        pytest.skip("needs a C compiler")

    def answer(name, *arguments):
        if name == "cuLaunchKernel":  # C passes 32-bit numbers
            launch_kernel(*(each & 0xFFFFFFFF for each in arguments[:9]), *arguments[9:])
        return 0

    call_back(monkeypatch, answer)
    monkeypatch.setattr(nvdec, "driver", calls.driver)
    stream, library = HostStream(), stand_in()
    stream.gpu, stream.sleeper, stream.close, stream.library = 0, 0, lambda: None, library
    monkeypatch.setattr(cuda, "Stream", lambda gpu: stream)
    monkeypatch.setattr(cuda, "context", nullcontext)
    slabs_on_host(monkeypatch, stream, 256 << 10)  # one for each frame
    monkeypatch.setattr(nvdec, "shared_pool", memory.MemoryPool)
    monkeypatch.setattr(nvdec, "_kernel", nvdec._kernel.__wrapped__)
    monkeypatch.setattr(nvdec, "_drivers_library", lambda: library)
    monkeypatch.setattr(nvdec, "_limits", lambda *_: (range(4096), range(4096), 1 << 16))
    return stream


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "h264"),
        ("a.mkv", "hevc"),
        ("a.ts", "h264"),
        ("a.webm", "libvpx-vp9"),
        ("a.nut", "h264"),  # as in RTSP: start codes, and parameter sets only in the header
        ("a.nut", "hevc"),
    ],
)
def test_packets_become_ffmpegs_frames_in_memory_that_is_used_again(host, tmp_path, name, codec, is_live):
    ramps = np.dstack([*np.mgrid[60:108, 90:154], np.full((48, 64), 100)]).astype(np.uint8)
    path = write_clip(tmp_path / name, [ramps + turn for turn in range(60)], codec)
    with open_video(path) as stream:
        expected = list(stream.container.decode(stream))
    with open_video(path) as stream:
        decoder = VideoDecoder(stream, expected[0], is_live, 0)
        for (image, stamp), frame in zip(decoder.decode(stream.container.demux()), expected, strict=True):
            got = np.frombuffer(ctypes.string_at(*image.span()), np.uint8).reshape(image.shape)
            assert (
                stamp == frame.pts and np.abs(got.astype(int) - frame.to_ndarray(format="rgb24")).max() <= 4
            )
        decoder.close()
    assert len(host.blocks) < 24 and host.library.open == 0


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.mkv", "hevc"), ("a.ts", "h264")])
def test_a_played_cameras_frames_keep_their_order_and_times_as_the_clip_repeats(
    host, tmp_path, monkeypatch, name, codec
):
    monkeypatch.setattr(cuda, "probe", lambda gpu: (True, None))
    path = write_clip(
        tmp_path / name, [np.full((48, 64, 3), 20 * turn, np.uint8) for turn in range(10)], codec
    )
    shots = []
    with open_video(path) as stream, closing(Feed(Channel(0, name, True), stream, "gpu", 0)) as feed:
        for packet in islice(read_footage(path, None).endless(), 35):
            [(_, decoded)] = decode_together([(feed, [TimedPacket(packet, arrived=packet.pts)])])
            shots += [(each.arrived, ctypes.string_at(each.pixels().address, 1)[0]) for each in decoded]
    assert len(shots) > 30
    assert shots == [(at, pytest.approx(20 * (at % 10), abs=3)) for at in range(len(shots))]


def test_a_packet_whose_lengths_are_wrong_gives_nothing(tmp_path):
    with open_video(write_clip(tmp_path / "a.mp4", [large(0), large(1)], "h264")) as stream:
        _, packet, *_ = stream.container.demux()
        assert StartCodes(stream).of(packet).startswith(b"\0\0\0\1" + bytes(packet)[4:20])
        assert StartCodes(stream).of(av.Packet(bytes(packet)[:-1])) == b""
