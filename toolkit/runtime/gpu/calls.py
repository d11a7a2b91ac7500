"""Calls to C that are made together. Under load, getting the GIL back takes far longer than most of them."""

import ctypes
import functools
import sys
from array import array
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

from toolkit.runtime.gpu import cuda, native

SOURCE = Path(__file__).with_name("calls.c")

_NAMES: dict[int, str] = {}  # of the functions, by address


def address_in(pointer: Any) -> int:
    return int.from_bytes(pointer, sys.byteorder)


def address_of(function: Any) -> int:
    """Of a function from ctypes that takes up to 11 integers or pointers, and returns 0 if it succeeds."""
    address = address_in(function)
    _NAMES[address] = function.__name__
    return address


def address_of_bytes(content: bytes) -> int:
    return address_in(ctypes.c_char_p(content))


@functools.cache
def driver(symbol: str) -> int:
    return address_of(cuda.entry_point(symbol))


class Calls:
    """As a context manager, it runs what is left when the block ends."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._kept: list[object] = []

    def add(self, function: int, *arguments: int) -> None:
        self._words += (function, len(arguments), *arguments)

    def keep(self, owner: object) -> None:
        """Hold the owner of memory that a call will read."""
        self._kept.append(owner)

    def table(self, words: Sequence[int], length: int = 0) -> int:
        """The address of these as int64, with zeros after them up to `length`."""
        self._kept.append(table := array("q", words))
        table.frombytes(bytes(8 * max(0, length - len(words))))
        return table.buffer_info()[0]

    def run(self, stream: cuda.Stream | None = None) -> None:
        """Make the calls, up to the first that fails. With a stream, they are made in its context."""
        words, self._words = array("q", self._words), []
        if (library := _library()) is None:
            with stream or nullcontext():
                status = _one_by_one(words)
        elif stream:
            switches = driver("cuCtxPushCurrent_v2"), driver("cuCtxPopCurrent_v2")
            status = library.make_calls(*words.buffer_info(), stream.context, *switches)
        else:
            status = library.make_calls(*words.buffer_info(), 0, 0, 0)
        if status:
            cuda.check(_NAMES[words[0]], status)

    def sleep_for(self, stream: cuda.Stream) -> None:
        self.add(driver("cuEventRecord"), stream.sleeper, stream.handle)
        self.add(driver("cuEventSynchronize"), stream.sleeper)

    def finish(self, stream: cuda.Stream, spins: bool = True) -> None:
        """Run, and wait for the stream. A wait that `spins` ends sooner, and keeps a core busy."""
        if spins:
            self.add(driver("cuStreamSynchronize"), stream.handle)
        else:
            self.sleep_for(stream)
        try:
            self.run(stream)
        except BaseException:
            stream.drain()  # what it has queued still uses the caller's memory
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.run()


@functools.cache
def _library() -> ctypes.CDLL | None:
    if library := native.library(SOURCE):
        library.make_calls.argtypes = [ctypes.c_uint64] * 5
    return library


def _one_by_one(words: array) -> int:
    """What calls.c does, for a host without a C compiler."""
    at = 0
    while at < len(words):
        function, count = words[at : at + 2]
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)
        if status := signature(function)(*words[at + 2 : at + 2 + count]):
            words[0] = function
            return status
        at += 2 + count
    return 0
