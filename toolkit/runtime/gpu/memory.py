"""The GPU's memory for images. It is taken in slabs and kept, since freeing makes the whole device wait."""

import math
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

from toolkit.runtime.gpu import cuda

SLAB_BYTES = 256 << 20  # for the hundred or so photographs that a full scheduler has in flight
_PAGE_BYTES = 256 << 10


class Slab:
    """One allocation, which is freed with its pool."""

    address = 0

    def __init__(self, gpu: int, size: int) -> None:
        self._gpu, self._pid = gpu, os.getpid()
        self.taken = bytearray(size // _PAGE_BYTES)  # 1 for each page that is in a block
        with cuda.context(gpu):
            self.address = int(cuda.call("cuMemAlloc", size))

    def __del__(self) -> None:
        if self.address and os.getpid() == self._pid:
            with suppress(Exception), cuda.context(self._gpu):  # the interpreter may be ending
                cuda.call("cuMemFree", self.address)


@dataclass(eq=False, slots=True)
class Block:
    """Pages in a row, which are free again once this is dropped."""

    pool: "MemoryPool"  # held, or each video whose frame is kept would start a new one
    slab: Slab
    first: int
    pages: int

    @property
    def address(self) -> int:
        return self.slab.address + self.first * _PAGE_BYTES

    @property
    def size(self) -> int:
        return self.pages * _PAGE_BYTES

    def __del__(self) -> None:
        self.slab.taken[self.first : self.first + self.pages] = bytes(self.pages)


class MemoryPool:
    """Thread-safe. Images of all sizes share its pages, so it grows only with the bytes in flight."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self._slabs = gpu, list[Slab]()
        self._taking, self._growing = threading.Lock(), threading.Lock()

    def idle_block(self, size: int) -> Block | None:
        """At least `size` bytes, if they can be had without allocating."""
        pages = math.ceil(size / _PAGE_BYTES)
        free = bytes(pages)
        with self._taking:
            for slab in self._slabs:
                if (first := slab.taken.find(free)) >= 0:
                    slab.taken[first : first + pages] = b"\1" * pages
                    return Block(self, slab, first, pages)
        return None

    def block(self, size: int) -> Block:
        while not (block := self.idle_block(size)):
            with self._growing:  # or each of the threads that found it full would add a slab
                if block := self.idle_block(size):
                    break
                self._slabs.append(Slab(self.gpu, math.ceil(size / SLAB_BYTES) * SLAB_BYTES))
        return block


_POOLS: weakref.WeakValueDictionary[int, MemoryPool] = weakref.WeakValueDictionary()


def shared_pool(gpu: int) -> MemoryPool:
    """It lasts for as long as anything holds it, or a block of it.

    A detector's own threads must not use it: `close` waits for them, perhaps in a signal handler that has
    interrupted a thread inside its lock.
    """
    return _POOLS.get(gpu) or _POOLS.setdefault(gpu, MemoryPool(gpu))
