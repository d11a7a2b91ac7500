"""A lane runs one batch at a time. On a GPU it is a CUDA stream, with graphs and memory of its own."""

import threading
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from toolkit.runtime.backends.variants import Backends


@dataclass(frozen=True, eq=False)
class Lane:
    backends: Backends
    sizes: Container[int]  # the batch sizes that it runs
    # Held until a batch is unpacked, since its results lie in the lane's memory.
    lock: threading.Lock = field(default_factory=threading.Lock)


def free_lane(lanes: Sequence[Lane], size: int, taken: Lane | None = None) -> Lane | None:
    """The first that could run a batch of this size now. `taken` is about to be locked."""
    for lane in lanes:
        if size in lane.sizes and lane is not taken and not lane.lock.locked():
            return lane
    return None
