"""The pool's bookkeeping, with a driver that only counts."""

import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count, pairwise
from types import SimpleNamespace

import pytest

from toolkit.runtime.gpu import memory
from toolkit.runtime.gpu.memory import SLAB_BYTES, MemoryPool


@pytest.fixture
def allocated(monkeypatch):
    """Sizes by address."""
    sizes, addresses = {}, count(1 << 40, 1 << 40)

    def call(name, argument):
        if name == "cuMemFree":
            return sizes.pop(argument)
        time.sleep(0.005)  # as in the driver, other threads run meanwhile
        sizes[address := next(addresses)] = argument
        return address

    monkeypatch.setattr(memory, "cuda", SimpleNamespace(context=nullcontext, call=call))
    return sizes


def assert_apart(blocks, allocated):
    spans = sorted((each.address, each.address + each.size) for each in blocks)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert all(
        any(at <= start and end <= at + size for at, size in allocated.items()) for start, end in spans
    )


def test_images_of_mixed_sizes_never_overlap_and_stay_in_one_slab(allocated):
    pool, in_flight, rng = MemoryPool(0), deque(), random.Random(0)
    for turn in range(20_000):
        size = rng.choice([130_000, 820_000, rng.randrange(1_400_000, 6_500_000)])
        in_flight.append(pool.block(size))
        assert in_flight[-1].size >= size
        if len(in_flight) > 80:
            del in_flight[rng.randrange(32)]
        if turn % 500 == 0:
            assert_apart(in_flight, allocated)
    assert list(allocated.values()) == [SLAB_BYTES]


def test_threads_that_find_it_full_add_only_what_they_need(allocated):
    pool = MemoryPool(0)
    with ThreadPoolExecutor(16) as threads:
        blocks = list(threads.map(pool.block, [SLAB_BYTES // 8] * 16))
    assert_apart(blocks, allocated)
    assert list(allocated.values()) == [SLAB_BYTES] * 2


def test_an_idle_block_allocates_nothing_and_small_ones_make_room_for_a_large_one(allocated):
    pool = MemoryPool(0)
    assert pool.idle_block(1) is None and not allocated
    blocks = [pool.block(SLAB_BYTES // 4) for _ in range(4)]
    assert pool.idle_block(1) is None
    blocks.clear()
    assert pool.idle_block(SLAB_BYTES).size == SLAB_BYTES and len(allocated) == 1


def test_a_kept_frame_of_each_video_shares_one_slab_until_the_last_is_dropped(allocated):
    kept = [memory.shared_pool(7).block(10_000) for _ in range(20)]
    assert list(allocated.values()) == [SLAB_BYTES]
    kept.append(memory.shared_pool(7).block(SLAB_BYTES + 1))
    assert_apart(kept, allocated)
    kept.clear()
    assert not allocated
