"""Lists of calls to C, and files that are read in C."""

import ctypes
import os

import pytest

from toolkit.images.decoding import read_file
from toolkit.runtime.gpu import calls, cuda, files


@pytest.mark.parametrize("is_compiled", [True, False])
def test_calls_are_made_in_order_up_to_the_first_that_fails(monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(calls, "_caller", lambda: calls.one_by_one)
    seen, added = [], calls.Calls()
    many = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 11)(lambda *given: seen.append(given) or 0)
    failing = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(lambda status: status)
    many.__name__, failing.__name__ = "many", "cuFailing"
    wide = (*range(10), 1 << 62)
    for function, arguments in (
        (many, wide),
        (failing, [0]),
        (many, wide[::-1]),
        (failing, [700]),
        (many, wide),
    ):
        added.add(calls.address_of(function), *arguments)
    with pytest.raises(cuda.CudaError, match="cuFailing failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        added.run()
    added.run()
    assert seen == [wide, wide[::-1]]


def test_files_that_are_read_together_are_those_that_are_read_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ROOM", 100)
    contents = {"a": b"1" * 60, "empty": b"", "too large": b"2" * 60, "é": b"3" * 40}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    paths = [tmp_path / "absent", *(tmp_path / name for name in contents), tmp_path, os.devnull]
    for given in paths, [*paths, f"{tmp_path}/a\0b"]:
        assert files.read_files(given) == list(map(read_file, given))
