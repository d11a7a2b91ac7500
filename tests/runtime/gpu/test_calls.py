"""Lists of calls to C."""

import ctypes

import pytest

from toolkit.runtime.gpu import calls, cuda


@pytest.mark.parametrize("is_compiled", [True, False])
def test_calls_are_made_in_order_up_to_the_first_that_fails(monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(calls, "_library", lambda: None)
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
