"""`Detector.stream`: threads decode the next batches while this one runs."""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.decoding import ImageLike, detached
from toolkit.images.fitting import Placement
from toolkit.runtime.detections import Detections, unread
from toolkit.system.threads import Outcome, ahead

log = logging.getLogger(__name__)

Prepared = tuple[np.ndarray, Placement | None]
_Entry = Prepared | Detections  # an image, or the result that stands for an unreadable one


@dataclass(frozen=True)
class Started:
    """A batch that may still be running."""

    finish: Callable[[], list[Detections]]
    release: Callable[[], object] = tuple


Start = Callable[[Sequence[Prepared]], Started]


class Results(Iterator[Detections]):
    """One result for each image, in order."""

    def __init__(
        self,
        images: Iterable[ImageLike],
        prepare: Callable[[ImageLike], Prepared],
        start: Start,
        workers: int,
        batch: int,
        is_ready: Callable[[object], bool] | None = None,
    ) -> None:
        # A cell of its own: a generator that held `self` would outlive a loop that breaks off.
        self._waited = [0.0]
        work = functools.partial(_prepare, prepare)
        # Enough ahead that every worker stays busy while one batch runs and the next one waits.
        futures = ahead(work, map(detached, images), workers, batch + 2 * workers, is_ready)
        self._results = _results(_batches(futures, batch, self._waited), start)

    @property
    def waited_s(self) -> float:
        """How long inference has stood still for want of decoded images."""
        return self._waited[0]

    def __next__(self) -> Detections:
        return next(self._results)

    def close(self) -> None:
        """Stop decoding. Dropping the last reference does the same."""
        self._results.close()


def _prepare(prepare: Callable[[ImageLike], Prepared], image: ImageLike | BadInput) -> Prepared:
    if isinstance(image, BadInput):
        raise image
    return prepare(image)


def _results(batches: Generator[list[_Entry], None, None], start: Start) -> Generator[Detections, None, None]:
    """Each batch is started before the one ahead of it is collected, so the GPU never waits for Python."""
    running: deque[tuple[list[_Entry], Started]] = deque()

    def collect() -> list[Detections]:
        entries, started = running.popleft()
        try:
            found = iter(started.finish())
        finally:
            started.release()
        return [next(found) if isinstance(entry, tuple) else entry for entry in entries]

    failure: Exception | None = None
    try:
        while True:
            try:
                entries = next(batches)
                readable = [entry for entry in entries if isinstance(entry, tuple)]
                running.append((entries, start(readable) if readable else Started(list)))
            except Exception as error:
                failure = error  # it waits for the results of the batch before it
                break
            if len(running) > 1:
                yield from collect()
        if running:
            yield from collect()
        if not isinstance(failure, StopIteration):
            raise failure
    finally:
        failure = None  # its traceback holds this frame
        batches.close()
        for _, started in running:
            started.release()


def _batches(
    futures: Generator[Outcome[Prepared], None, None], batch: int, waited: list[float]
) -> Generator[list[_Entry], None, None]:
    entries: list[_Entry] = []
    try:
        for future in futures:
            if not future.done():
                started = time.perf_counter()
                future.exception()
                waited[0] += time.perf_counter() - started
            try:
                entries.append(future.result())
            except BadInput as error:
                log.warning("%s", error)
                entries.append(unread(str(error)))
            if len(entries) == batch:
                yield entries
                entries = []
    except Exception:
        yield entries  # the images before the failure still get their results
        raise
    finally:
        futures.close()
    yield entries
