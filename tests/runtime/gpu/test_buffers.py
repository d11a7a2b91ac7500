import numpy as np

from tests.runtime.gpu.host import HostDriver, at_once, device_array
from toolkit.package.manifest import TensorSpec
from toolkit.runtime.gpu.buffers import Buffers
from toolkit.runtime.gpu.cuda import Stream

TENSORS = [
    TensorSpec(name="a", dtype="float32", shape=(7, 4)),
    TensorSpec(name="b", dtype="uint8", shape=(3,)),
]


def test_each_size_has_aligned_tensors_that_do_not_overlap_and_one_copy_brings_them_all(monkeypatch):
    driver, stream = HostDriver(monkeypatch), Stream()
    with stream:
        buffers = Buffers(stream, TENSORS, [1, 3, 5])
        stream.wait()
        assert len(driver.memory) == 2 and not any(block.any() for block in driver.memory.values())
        for size, bindings in buffers.bindings.items():
            assert [each.host.shape for each in bindings] == [(size, 7, 4), (size, 3)]
            assert all((each.address - buffers.device) % 256 == 0 for each in bindings)
            for value, binding in enumerate(bindings, size):
                device_array(binding)[:] = value
            first, second = at_once(buffers.download, size)
            stream.wait()
            assert np.all(first == size) and np.all(second == size + 1)
    stream.close()
    assert not driver.memory
