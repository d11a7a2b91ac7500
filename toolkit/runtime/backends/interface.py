"""What the runtime asks of a backend."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.runtime.gpu.pixels import Pixels
from toolkit.runtime.nms import Final
from toolkit.system.progress import Progress

Batch = Sequence[Pixels] | np.ndarray
Outputs = Sequence[np.ndarray]
Thresholds = Sequence[float]  # one for each image

IN_FLIGHT = 2  # one batch is uploaded while the one before it runs


@dataclass(frozen=True)
class Pending:
    """A batch that may still be running."""

    outputs: Callable[[], Outputs | Final]  # waits for them; they are valid until `release`
    release: Callable[[], object] = tuple


class Backend(ABC):
    """Runs one input size. Making one loads the model. It need not be thread-safe."""

    resizes = False  # once prepared: whether a batch may hold images on the GPU, and any that `can_resize`

    def __init__(self) -> None:
        self.notes: list[str] = []  # where it runs less well than it could, and why

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:  # noqa: B027
        """Do now whatever would otherwise stall the first call at each size."""

    @abstractmethod
    def run(self, batch: Batch, thresholds: Thresholds = ()) -> Outputs | Final:
        """Inputs in host memory to outputs in host memory, valid until the next call.

        A backend that has wtk's kernels goes on through the thresholds and NMS.
        """

    def submit(self, batch: Batch, thresholds: Thresholds, spins: bool = False) -> Pending:
        """Start a batch. A backend that can do so returns before it has finished.

        A wait for the outputs that `spins` ends sooner, and keeps a core busy.
        """
        outputs = copy.deepcopy(self.run(batch, thresholds))
        return Pending(lambda: outputs)

    def device_ms(self, size: int) -> float | None:
        """The GPU's own time for one run on the inputs that it already holds, if that can be told."""
        return None

    def cpu_operators(self) -> dict[str, int]:
        """How many nodes of each operator a GPU backend leaves on the CPU."""
        return {}

    @abstractmethod
    def close(self) -> None: ...
