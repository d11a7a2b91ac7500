"""What the runtime asks of a backend."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from toolkit.system.progress import Progress

Batch = Sequence[np.ndarray] | np.ndarray


class Backend(Protocol):
    """Making one loads the model. It need not be thread-safe: `Detector` takes turns."""

    notes: list[str]  # where it runs less well than it could, and why

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        """Do now whatever would otherwise stall the first call at each size."""

    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        """Inputs in host memory to outputs in host memory, valid until the next call."""

    def device_ms(self, size: int) -> float | None:
        """The GPU's own time for one run on the inputs that it already holds, if that can be told."""

    def close(self) -> None: ...


class Pending(Protocol):
    def outputs(self) -> Sequence[np.ndarray]:
        """Wait for them. They are valid until `release`."""

    def release(self) -> None: ...


@runtime_checkable
class Overlapping(Protocol):
    """A backend that can take in a batch while the one before it runs."""

    def submit(self, batch: Batch) -> Pending: ...


@runtime_checkable
class Resizing(Protocol):
    resizes: bool  # once prepared: whether a batch may hold any image that `resizing.can_resize`
