"""The sums that masks are made of: the kernel's, against NumPy's."""

import numpy as np
import pytest

from tests.runtime.gpu.emulation import HostStream, emulate
from tests.runtime.gpu.host import HostDriver, at_once, device_array
from toolkit.package.manifest import TensorSpec
from toolkit.runtime.gpu import prototypes
from toolkit.runtime.gpu.buffers import Buffers
from toolkit.runtime.gpu.cuda import Stream, call

SHAPE = 3, 32, 50, 70


def assert_sums(held, values, counts):
    rng = np.random.default_rng(sum(counts))
    corners = [rng.integers(0, (70, 50), (count, 2)) for count in counts]
    windows = [np.c_[each, rng.integers(1, (71, 51) - each)].astype(np.int32) for each in corners]
    weights = [rng.normal(size=(count, 32)).astype(np.float32) for count in counts]
    for image, got in enumerate(prototypes.weigh(held, weights, windows)):
        whole = np.tensordot(weights[image], values[image], 1)
        cut = [
            each[y : y + h, x : x + w].ravel()
            for each, (x, y, w, h) in zip(whole, windows[image], strict=True)
        ]
        np.testing.assert_allclose(got, np.concatenate([[], *cut]), atol=1e-4)


def assert_every_case(held, values):
    for counts in (5, 0, 20), (0, 0, 0), (900, 1024, 1):
        assert_sums(held, values, counts)


@pytest.fixture
def values():
    return np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)


def test_the_cpu_sums_each_window(values):
    assert_every_case(values, values)


@pytest.mark.parametrize("room", [1, 1 << 21])
def test_the_kernels_logic_sums_each_window_however_many_launches_it_takes(values, monkeypatch, room):
    emulate(monkeypatch)
    monkeypatch.setattr(prototypes, "_ROOM", room)
    weigher = prototypes.Weigher(HostStream(), *SHAPE[1:])
    assert_every_case(weigher.prototypes(values.ctypes.data, SHAPE), values)


@pytest.mark.gpu
def test_the_gpu_sums_each_window(values):
    stream = Stream()
    with stream:
        held = prototypes.Weigher(stream, *SHAPE[1:]).prototypes(stream.device_memory(values.nbytes), SHAPE)
        call("cuMemcpyHtoDAsync", held.address, values.ctypes.data, values.nbytes, stream.handle)
        stream.wait()
    assert_every_case(held, values)
    stream.close()


def test_a_resident_output_is_never_downloaded(monkeypatch):
    HostDriver(monkeypatch)
    stream, specs = (
        Stream(),
        [TensorSpec(name=name, dtype="float32", shape=(n,)) for name, n in (("a", 3), ("b", 999))],
    )
    with stream:
        graphs = Buffers(stream, specs, [1, 2], lambda *place: place)
        stream.wait()
        for value, binding in enumerate(graphs.bindings[2], 1):
            device_array(binding)[:] = value
        small, (address, shape) = at_once(graphs.download, 2)
        stream.wait()
    assert small.tolist() == [[1] * 3] * 2 and small.base.nbytes < 999
    assert (address, shape) == (graphs.bindings[2][1].address, (2, 999))
    assert (device_array(graphs.bindings[2][1]) == 2).all()
