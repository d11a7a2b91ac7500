"""How large an image may be, and how many pixels are decoded at once. A tiny file can hold millions."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

from toolkit.errors import BadInput

MAX_PIXELS = 120_000_000  # the cameras that are sold as 100 megapixels have up to 108
MAX_SIDE = 65_535  # as in JPEG
SMALL_PIXELS = 13_000_000  # a phone's photograph has 12 million
_SMALL_AT_ONCE = 8
_LEAST_WIDTH = 1024  # that a narrow image counts as: resizing stretches its rows first


class Postponed(BadInput):
    """Not an error: the image is large, and this thread is for small ones."""


class Turnstile:
    """Lets threads through in the order that they came, while their pixels fit."""

    def __init__(self, capacity: int) -> None:
        self._free = self._capacity = capacity
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        pixels, held, own = min(pixels, self._capacity), 0, object()
        try:
            with self._changed:
                self._waiting.append(own)
                try:
                    self._changed.wait_for(lambda: self._waiting[0] is own and pixels <= self._free)
                    self._free, held = self._free - pixels, pixels
                finally:
                    self._waiting.remove(own)
                    self._changed.notify_all()
            yield
        finally:
            with self._changed:
                self._free += held
                self._changed.notify_all()


@dataclass(frozen=True)
class Admission:
    """Small and large images have a gate each, so that a small one never waits for a large one."""

    max_pixels: int = MAX_PIXELS
    small: Turnstile | None = None
    large: Turnstile | None = None
    postpones_large: bool = False

    @classmethod
    def shared(cls, max_pixels: int) -> "Admission":
        """For all the threads of one detector."""
        return cls(max_pixels, Turnstile(_SMALL_AT_ONCE * SMALL_PIXELS), Turnstile(max_pixels))

    def postponing(self) -> "Admission":
        return replace(self, postpones_large=True)

    def admit(self, name: str, width: int, height: int) -> AbstractContextManager[None]:
        """Hold it for as long as the image is in memory at its full size."""
        check_size(name, width, height, self.max_pixels)
        pixels = max(width, _LEAST_WIDTH) * height
        if pixels > SMALL_PIXELS and self.postpones_large:
            raise Postponed(f"{name} is large.")
        gate = self.large if pixels > SMALL_PIXELS else self.small
        return gate.holding(pixels) if gate else nullcontext()


UNSHARED = Admission()


def check_size(name: str, width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    if width * height > max_pixels:
        raise too_large(name, max_pixels)
    if max(width, height) > MAX_SIDE:
        raise BadInput(
            f"{name} is {width:,} by {height:,} pixels, and a side may have {MAX_SIDE:,}. "
            "Scale it down, or cut it up."
        )


def too_large(name: str, max_pixels: int) -> BadInput:
    return BadInput(
        f"{name} has over {max_pixels / 1e6:g} million pixels. Scale it down, or cut it up. "
        "toolkit.load's max_pixels and wtk detect's --max-pixels set that limit."
    )
