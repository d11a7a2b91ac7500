"""`Detector.stream`: threads decode the next batches while this one runs."""

import functools
import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import numpy as np

from toolkit.errors import BadInput
from toolkit.images import ImageLike, Placement, detached
from toolkit.runtime.detections import unread
from toolkit.threads import ahead

log = logging.getLogger(__name__)

Prepared = tuple[np.ndarray, Placement | None]


class Results(Iterator[Any]):
    """One result for each image, in order."""

    def __init__(
        self,
        images: Iterable[ImageLike],
        prepare: Callable[[ImageLike], Prepared],
        run: Callable[[Sequence[Prepared]], list[Any]],
        workers: int,
        batch: int,
    ) -> None:
        # A cell of its own: a generator that held `self` would outlive a loop that breaks off.
        self._waited = [0.0]
        # Enough ahead that every worker stays busy while a batch runs and the next one waits.
        futures = ahead(
            functools.partial(_prepare, prepare), map(detached, images), workers, 2 * (batch + workers)
        )
        self._results = _results(_batches(futures, batch, self._waited), run)

    @property
    def waited_s(self) -> float:
        """How long inference has stood still for want of decoded images."""
        return self._waited[0]

    def __next__(self) -> Any:
        return next(self._results)

    def close(self) -> None:
        """Stop decoding. Dropping the last reference does the same."""
        self._results.close()


def _prepare(prepare: Callable[[ImageLike], Prepared], image: ImageLike | BadInput) -> Prepared:
    if isinstance(image, BadInput):
        raise image
    return prepare(image)


def _results(
    batches: Generator[list[Any], None, None], run: Callable[[Sequence[Prepared]], list[Any]]
) -> Generator[Any, None, None]:
    with closing(batches):
        for slots in batches:
            readable = [slot for slot in slots if isinstance(slot, tuple)]
            found = iter(run(readable) if readable else ())
            yield from [next(found) if isinstance(slot, tuple) else slot for slot in slots]


def _batches(
    futures: Generator[Future[Prepared], None, None], batch: int, waited: list[float]
) -> Generator[list[Any], None, None]:
    """Each slot is a prepared image, or the result that stands for an unreadable one."""
    slots: list[Any] = []
    try:
        for future in futures:
            if not future.done():
                started = time.perf_counter()
                future.exception()
                waited[0] += time.perf_counter() - started
            try:
                slots.append(future.result())
            except BadInput as error:
                log.warning("%s", error)
                slots.append(unread(str(error)))
            if len(slots) == batch:
                yield slots
                slots = []
    except Exception:
        yield slots  # the images before the failure still get their results
        raise
    finally:
        futures.close()
    yield slots
