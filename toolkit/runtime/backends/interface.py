"""What the runtime asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.runtime.gpu.pixels import Pixels
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.runtime.nms import Final
from toolkit.system.progress import Progress

Batch = Sequence[Pixels] | np.ndarray
Outputs = Sequence[np.ndarray]


class Order(NamedTuple):
    """How a batch is to be finished. The sequences have an entry for each image, or none."""

    thresholds: Sequence[float] = ()
    placements: Sequence[Any] = ()
    spins: bool = True  # while it waits for the GPU. That ends the wait sooner, and keeps a core busy.


PLAIN = Order()


class Backend(ABC):
    """Runs one input size. Making one loads the model. It need not be thread-safe."""

    resizes = False  # once prepared: whether a batch may hold images on the GPU, and any that `can_resize`

    def __init__(self) -> None:
        self.notes: list[str] = []  # where it runs less well than it could, and why

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:  # noqa: B027
        """Do now whatever would otherwise stall the first call at each size."""

    @abstractmethod
    def run(self, batch: Batch, order: Order = PLAIN) -> Outputs | Final:
        """Inputs in host memory to outputs in host memory, valid until the next call.

        A backend that has wtk's kernels goes on through the thresholds and NMS, to each image's own pixels.
        """

    def twin_sizes(self) -> Sequence[Sequence[int]]:
        """Once prepared: for each further stream that is worth having, the batch sizes that it runs."""
        return ()

    def twin(self, workspace: Workspace) -> "Backend":
        """The same model on another stream, not yet prepared. It must be closed before this one."""
        raise NotImplementedError

    def device_ms(self, size: int) -> float | None:
        """The GPU's own time for one run on the inputs that it already holds, if that can be told."""
        return None

    def gives_non_finite(self, image: np.ndarray) -> bool:
        """Whether an engine that no export has checked gives NaN or infinity for it."""
        return False

    def cpu_operators(self) -> dict[str, int]:
        """How many nodes of each operator a GPU backend leaves on the CPU."""
        return {}

    @abstractmethod
    def close(self) -> None: ...
