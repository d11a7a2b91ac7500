"""Both ways to finish NMS, against torchvision's."""

import numpy as np
import pytest
import torch
from torchvision.ops import nms

from tests.runtime.gpu.emulation import HostStream, emulate
from toolkit.runtime.detections import Detections
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.cuda import Stream, call
from toolkit.runtime.gpu.nms import NmsFinisher
from toolkit.runtime.unpacking import kept_rows

IOU = 0.45


def crowds():
    """Outputs in which only the first box is settled, and what greedy NMS keeps of each."""
    random, images = (
        np.random.default_rng(0),
        [(1023, 200, 3), (1023, 900, 1), (700, 30, 80), (2, 1, 1), (33, 40, 1), (64, 90, 2)],
    )
    boxes, scores = np.zeros((len(images), 1024, 4), np.float32), np.zeros((len(images), 1024), np.float32)
    labels, kept = np.zeros(scores.shape, np.int32), []
    for row, (count, spread, classes) in enumerate(images):
        corners = random.integers(0, spread, (count, 2))
        boxes[row, :count] = np.hstack([corners, corners + random.integers(20, 60, (count, 2))])
        scores[row, :count], labels[row, :count] = (
            np.linspace(1, 0.01, count),
            random.integers(0, classes, count),
        )
        apart = torch.tensor(boxes[row, :count] + 1000.0 * labels[row, :count, None], dtype=torch.float32)
        kept.append(nms(apart, torch.tensor(scores[row, :count]), IOU).numpy())
    labels[:, -1] = -2
    return [boxes, scores, labels, random.random((*scores.shape, 17, 3), np.float32)], kept


def assert_finished(got, given, kept):
    for row, indices in enumerate(kept):
        for after, before in zip(got, given, strict=True):
            np.testing.assert_array_equal(after[row, : len(indices)], before[row, indices])
        assert not any(after[row, len(indices) :].any() for after in got[:3])


def test_the_cpu_keeps_what_torchvision_keeps():
    given, kept = crowds()
    for row, indices in enumerate(kept):
        np.testing.assert_array_equal(
            kept_rows(Detections(*(each[row] for each in given[:3])), 0, IOU), indices
        )


def test_the_kernels_logic_keeps_what_torchvision_keeps(monkeypatch):
    emulate(monkeypatch)
    given, kept = crowds()
    got = [each.copy() for each in given]
    NmsFinisher(HostStream(), IOU).enqueue([Binding("", each, each.ctypes.data) for each in got], 0)
    assert_finished(got, given, kept)


@pytest.mark.gpu
def test_the_gpu_keeps_what_torchvision_keeps():
    (given, kept), stream = crowds(), Stream()
    with stream:
        finisher = NmsFinisher(stream, IOU)
        bindings = [Binding("", np.empty_like(each), stream.device_memory(each.nbytes)) for each in given]
        for _ in range(50):  # a race would not show every time
            for binding, each in zip(bindings, given, strict=True):
                call("cuMemcpyHtoDAsync", binding.address, each.ctypes.data, each.nbytes, stream.handle)
            finisher.enqueue(bindings, stream.handle)
            stream.wait()
            for binding in bindings:
                call("cuMemcpyDtoH", binding.host.ctypes.data, binding.address, binding.host.nbytes)
            assert_finished([binding.host for binding in bindings], given, kept)
    stream.close()
