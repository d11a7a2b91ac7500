"""What a detector has done since it was loaded."""

import threading
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """All but `batches` count images."""

    batches: dict[int, int]  # how many have run at each batch size
    done: int
    failed: int
    refused: int  # with `Overloaded`
    waiting: int


class Counts:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may add to them on a thread that holds it
        self.clear()

    def clear(self) -> None:
        self._batches: Counter[int] = Counter()
        self._failed = self._refused = 0

    def add_batch(self, images: int) -> None:
        with self._lock:
            self._batches[images] += 1

    def add_failed(self, images: int) -> None:
        with self._lock:
            self._failed += images

    def add_refused(self) -> None:
        with self._lock:
            self._refused += 1

    def stats(self, waiting: int) -> Stats:
        """It takes no lock, so a signal handler that interrupts it holds up no other thread."""
        batches = dict(sorted(dict(self._batches).items()))
        done = sum(size * count for size, count in batches.items())
        return Stats(batches, done, self._failed, self._refused, waiting)
