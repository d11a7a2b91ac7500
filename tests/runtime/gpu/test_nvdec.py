"""What follows NVDEC, with the kernel compiled for the CPU. test_video.py runs the real decoder."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.gpu.emulation import HostStream, emulate
from toolkit.runtime.gpu import cuda, nvdec, pixels
from toolkit.runtime.gpu.kernels import Kernel

av = pytest.importorskip("av")


def test_surfaces_become_ffmpegs_rgb_and_a_dropped_frames_memory_is_used_again(monkeypatch):
    emulate(monkeypatch)
    stream, decoder = HostStream(), object.__new__(nvdec.VideoDecoder)
    stream.gpu = 0
    monkeypatch.setattr(cuda, "context", nullcontext)
    monkeypatch.setattr(pixels.Pool, "grow", lambda _, size: stream.device_memory(size))
    monkeypatch.setattr(nvdec, "shown_width", lambda _, stored: stored)
    ramps = np.dstack([*np.mgrid[60:108, 90:154], np.full((48, 64), 200)]).astype(np.uint8)
    frames = [av.VideoFrame.from_ndarray(each, "rgb24").reformat(format="nv12") for each in (ramps, ~ramps)]
    planes = [frame.to_ndarray() for frame in frames]
    surfaces = [
        SimpleNamespace(
            shape=each.shape, getPTS=int, GetPtrToPlane=[each.ctypes.data, each[48:].ctypes.data].__getitem__
        )
        for each in planes
    ]
    vars(decoder).update(
        _stream=stream,
        _video=None,
        _pool=pixels.Pool(0),
        _kernel=Kernel(stream, "nv12", "to_rgb", 12),
        _colours=nvdec.colour_fields(0, False),
        _decoder=SimpleNamespace(Decode=lambda _: surfaces),
    )
    decoded = [image for image, _ in decoder._frames(None, {})]
    blocks = {block.ctypes.data: block for block in stream.blocks}
    for image, frame in zip(decoded, frames, strict=True):
        got = np.ndarray(image.shape, np.uint8, blocks[image.address], strides=image.strides)
        assert np.abs(got.astype(int) - frame.to_ndarray(format="rgb24")).max() <= 4
    del decoded, image
    assert {image.address for image, _ in decoder._frames(None, {})} == set(blocks)
