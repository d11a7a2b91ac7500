"""How a batch is cut up for the GPU. Host memory stands in for the device; test_gpu.py has the real one."""

import ctypes
import threading
import time
from contextlib import closing, nullcontext

import numpy as np
import psutil
import pytest

from tests.runtime.gpu.host import at_once, require_copier, upload_to_host
from toolkit.runtime.gpu import copier, cuda, native, uploading

BATCH = np.random.default_rng(0).integers(1, 255, (7, 501, 499, 3), np.uint8)  # 5 MB, on no boundary


@pytest.fixture
def uploads(monkeypatch):
    return upload_to_host(monkeypatch)


@pytest.fixture
def uploader(uploads):
    require_copier()
    with closing(uploading.Uploader(nullcontext(), np.zeros_like(BATCH))) as made:
        yield made
    assert not helpers()


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == copier.THREAD_NAME]


@pytest.mark.parametrize("batch", [BATCH, list(BATCH), BATCH[::-1, :, :, ::-1], BATCH[:2], list(BATCH[:1])])
def test_every_byte_lands_in_its_place_and_nowhere_else(uploader, batch):
    device = np.zeros_like(BATCH)
    at_once(uploader.send, batch, device.ctypes.data, 0)
    assert np.array_equal(device[: len(batch)], batch)
    assert not device[len(batch) :].any()


def test_batches_in_quick_succession_never_mix(uploader):
    random, source = np.random.default_rng(1), BATCH.ravel()
    device = np.zeros_like(source)
    for _ in range(300):
        edges = np.sort(random.choice(len(source), 2 * random.integers(1, 12), replace=False)).tolist()
        parts = [
            (start, source[random.integers(len(source) - end + start) :][: end - start])
            for start, end in zip(edges[::2], edges[1::2], strict=True)
        ]
        at_once(uploader.copy, parts, device.ctypes.data, 0)
        assert all(np.array_equal(device[start : start + len(part)], part) for start, part in parts)


def test_a_large_batch_is_uploaded_from_pinned_memory_and_a_small_one_as_it_lies(uploader, uploads):
    device = np.zeros_like(BATCH)
    at_once(uploader.send, BATCH, device.ctypes.data, 0)
    assert sum(uploads.sizes) == BATCH.nbytes and BATCH.ctypes.data not in uploads.sources
    at_once(uploader.send, BATCH[:1], device.ctypes.data, 0)
    assert uploads.sources[-1] == BATCH.ctypes.data


def test_a_pinned_batch_is_uploaded_as_it_lies(monkeypatch):
    require_copier()
    uploads, device = upload_to_host(monkeypatch, lambda *_: 0), np.zeros_like(BATCH)
    with closing(uploading.Uploader(nullcontext(), np.zeros_like(BATCH))) as uploader:
        at_once(uploader.send, list(BATCH), device.ctypes.data, 0)
    assert np.array_equal(device, BATCH) and uploads.sources == [each.ctypes.data for each in BATCH]


def test_a_failed_upload_is_raised_and_the_next_one_is_whole(uploader, uploads):
    device = np.zeros_like(BATCH)
    uploads.status = 700
    with pytest.raises(cuda.CudaError, match="ILLEGAL_ADDRESS"):
        at_once(uploader.send, BATCH[::-1], device.ctypes.data, 0)
    uploads.status = 0
    at_once(uploader.send, BATCH, device.ctypes.data, 0)
    assert np.array_equal(device, BATCH)


def test_helpers_sleep_between_batches(uploader):
    def seconds():
        ours = {thread.native_id for thread in helpers()}
        assert len(ours) == 3
        return sum(
            each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ours
        )

    device = np.zeros_like(BATCH)
    at_once(uploader.send, BATCH, device.ctypes.data, 0)
    before = seconds()
    time.sleep(0.5)
    assert seconds() - before < 0.1


def test_a_batch_of_more_chunks_than_the_copier_has_flags_arrives_whole(uploads):
    require_copier()
    source = np.resize(np.arange(1, 252, dtype=np.uint8), (1, 513 << 20))
    device = np.zeros_like(source)
    with closing(uploading.Uploader(nullcontext(), np.zeros_like(source))) as uploader:
        at_once(uploader.send, source, device.ctypes.data, 0)
    assert np.array_equal(device, source)


def test_a_build_of_other_source_is_not_loaded(monkeypatch, tmp_path):
    require_copier()
    built, text = native.library_path(copier.SOURCE), copier.SOURCE.read_text()
    (tmp_path / built.name).write_bytes(built.read_bytes())
    monkeypatch.setattr(copier, "SOURCE", tmp_path / "copier.c")
    copier.SOURCE.write_text(text)
    assert isinstance(copier.library.__wrapped__(), ctypes.CDLL)
    copier.SOURCE.write_text(text + "\n")
    assert copier.library.__wrapped__() is None


@pytest.mark.parametrize("batch", [BATCH[:, :6], [*BATCH, BATCH[0]]])
def test_a_batch_that_does_not_fit_is_refused_before_any_copy(uploader, uploads, batch):
    with pytest.raises(ValueError, match="do not fit"):
        at_once(uploader.send, batch, 0, 0)
    assert not uploads.sizes


def test_without_a_compiler_the_driver_copies_the_batch_as_it_lies(monkeypatch, uploads):
    monkeypatch.setattr(copier, "library", lambda: None)
    device = np.zeros_like(BATCH)
    with closing(uploading.Uploader(nullcontext(), np.zeros_like(BATCH))) as uploader:
        at_once(uploader.send, BATCH, device.ctypes.data, 0)
        assert not helpers()
    assert np.array_equal(device, BATCH) and uploads.sources == [BATCH.ctypes.data]
