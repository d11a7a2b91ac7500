"""A job is one image, or a region of one, on its way to a batch. Its sink takes the outcome."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from toolkit.errors import BadInput
from toolkit.images.fitting import Placement
from toolkit.images.tiling import Rectangle, Tiling
from toolkit.runtime.detections import Detections, Selection

Outcome = Detections | Exception


class Closed(BadInput):
    def __init__(self, message: str = "This detector is closed. Call toolkit.load again.") -> None:
        super().__init__(message)


class Options(NamedTuple):
    selection: Selection
    batch: int  # the largest that it may be in
    workers: int  # it is decoded only while fewer decoders than these are busy
    is_streamed: bool = False
    tiling: Tiling | None = None


class Sink(Protocol):
    """The detector's threads call it, and it must not raise."""

    @property
    def is_abandoned(self) -> bool:
        """Whether its jobs need not be decoded."""

    def begin(self) -> bool:
        """Called once for each job, before `settle`. If it is false, the job is dropped."""

    def settle(self, job: "Job", outcome: Outcome) -> None: ...


class Mailbox:
    """A sink from which one thread collects the outcomes, by their jobs' places."""

    def __init__(self) -> None:
        self._coming: SimpleQueue[tuple[Job, Outcome]] = SimpleQueue()
        self._arrived: dict[int, tuple[Job, Outcome]] = {}
        self.is_abandoned = False
        self.waited_s = 0.0  # for jobs that were not yet ready for a batch

    def begin(self) -> bool:
        return not self.is_abandoned

    def settle(self, job: "Job", outcome: Outcome) -> None:
        self._coming.put((job, outcome))

    def collect(self, place: int) -> Outcome:
        started = time.perf_counter()
        while place not in self._arrived:
            job, _ = arrival = self._coming.get()
            self._arrived[job.place] = arrival
        job, outcome = self._arrived.pop(place)
        self.waited_s += max(0, job.ready_at - started)
        return outcome


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Job:
    image: Any  # a `Frame`'s content. Once it is prepared, the pixels that a backend takes.
    options: Options
    sink: Sink | None = None  # None for a call that runs on its own thread
    place: int = 0  # among the jobs of its sink
    region: Rectangle | None = None  # of its image, which is cut out as it runs. Its boxes are in that.
    bytes: int = 0  # that it keeps in memory while it waits
    # Preparing it sets these three.
    variant: int | None = None  # the index of its input size
    placement: Placement | None = None
    tiles: Sequence["Job"] = ()  # that run with it, until they are handed on
    # The queue sets these two.
    company: Sequence["Job"] = ()  # while it is being decoded: the jobs that become ready with it
    ready_at: float = 0.0

    @property
    def is_abandoned(self) -> bool:
        return self.sink is None or self.sink.is_abandoned

    def with_tiles(self) -> list["Job"]:
        """The jobs that it runs as. It comes last, so that it keeps its place in the queue for them all."""
        tiles, self.tiles = self.tiles, ()
        return [*tiles, self]

    def begin(self) -> bool:
        return self.sink is not None and self.sink.begin()

    def settle(self, outcome: Outcome) -> None:
        sink, self.sink, self.image = self.sink, None, None  # before its caller takes the image to be free
        if sink:
            sink.settle(self, outcome)
