"""How a batch is cut up for the GPU. Host memory stands in for the device; test_gpu.py has the real one."""

import ctypes
from contextlib import nullcontext

import numpy as np
import pytest

from toolkit.runtime import uploading

BATCH = np.random.default_rng(0).integers(0, 255, (5, 7, 9, 3), np.uint8)


@pytest.fixture
def uploader(monkeypatch):
    def call(name, *arguments):
        if name != "cuMemcpyHtoDAsync":
            raise uploading.CudaError(name)
        ctypes.memmove(*arguments[:3])

    monkeypatch.setattr(uploading, "call", call)
    monkeypatch.setattr(uploading, "cores", lambda: 4)
    monkeypatch.setattr(uploading, "SHARED_BYTES", 500)
    made = uploading.Uploader(nullcontext(), np.zeros_like(BATCH))
    yield made
    made.close()


@pytest.mark.parametrize("batch", [BATCH, list(BATCH), BATCH[::-1, :, :, ::-1], BATCH[:2], list(BATCH[:1])])
def test_every_byte_lands_in_its_place_and_nowhere_else(uploader, batch):
    device = np.zeros_like(BATCH)
    uploader.send(batch, device.ctypes.data, 0)
    np.testing.assert_array_equal(device[: len(batch)], batch)
    assert not device[len(batch) :].any()


@pytest.mark.parametrize("batch", [BATCH[:, :6], [*BATCH, BATCH[0]]])
def test_a_batch_that_does_not_fit_is_refused_before_any_copy(uploader, batch):
    with pytest.raises(ValueError, match="do not fit"):
        uploader.send(batch, 0, 0)
