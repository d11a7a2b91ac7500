"""`Detector.stream`: threads decode the next batches while this one runs."""

import logging
import re
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from toolkit.errors import BadInput
from toolkit.runtime.conveyor import Conveyor
from toolkit.runtime.detections import Detections, unread
from toolkit.runtime.preparing import Prepared
from toolkit.runtime.stats import Counts

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_WRONG_THREAD = re.compile("in that same thread|re-enter the tee")  # as sqlite3 and itertools say it
_Entry = Prepared | BaseException


@dataclass(frozen=True)
class Started:
    """A batch that may still be running."""

    finish: Callable[[], list[Detections]]
    release: Callable[[], object] = tuple


Start = Callable[[Sequence[Prepared]], Started]


class Results(Iterator[Detections]):
    """One result for each image, in order."""

    def __init__(self, conveyor: Conveyor, start: Start, nothing: Detections, counts: Counts) -> None:
        """`nothing` has the fields of an image that cannot be read."""
        # A generator that held `self` would outlive a loop that breaks off.
        self._conveyor, self._results = conveyor, _results(conveyor, start, nothing, counts)

    @property
    def waited_s(self) -> float:
        """How long inference has stood still for want of decoded images."""
        return self._conveyor.waited_s

    def __next__(self) -> Detections:
        return next(self._results)

    def close(self) -> None:
        """Stop decoding. Dropping the last reference does the same."""
        self._results.close()


def _results(
    conveyor: Conveyor, start: Start, nothing: Detections, counts: Counts
) -> Generator[Detections, None, None]:
    """Each batch is started before the one ahead of it is collected, so the GPU never waits for Python."""
    running: deque[tuple[list[BaseException | None], Started]] = deque()

    def collect() -> Iterator[Detections]:
        errors, started = running.popleft()
        try:
            found = iter(started.finish())
        except Exception:
            counts.add_failed(len(errors))
            raise
        finally:
            started.release()
        for error in errors:
            if error:
                counts.add_failed(1)
                if not isinstance(error, BadInput):
                    raise error
                log.warning("%s", error)
            yield unread(str(error), nothing) if error else next(found)

    def begin(entries: list[_Entry]) -> bool:
        if entries:
            readable = [entry for entry in entries if isinstance(entry, tuple)]
            errors = [None if isinstance(entry, tuple) else entry for entry in entries]
            running.append((errors, start(readable) if readable else Started(list)))
        return bool(entries)

    failure: Exception | None = None
    try:
        while True:
            try:
                has_begun = begin(conveyor.take(may_wait=not running))
            except Exception as error:
                failure = error  # it waits for the results of the batch before it
                break
            if len(running) > has_begun:
                yield from collect()
        if running:
            yield from collect()
        if not isinstance(failure, StopIteration):
            raise failure
    finally:
        failure = None  # its traceback holds this frame
        conveyor.close()
        for _, started in running:
            started.release()


def for_another_thread(items: Iterable[Item]) -> Iterator[Item]:
    """That thread gets this one's PyTorch CUDA stream."""
    torch = sys.modules.get("torch")
    current = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None

    def read() -> Iterator[Item]:
        if torch and current:
            torch.cuda.set_stream(current)
        try:
            yield from items
        except Exception as error:
            if not _WRONG_THREAD.search(str(error)):
                raise
            raise BadInput(
                f"stream reads an iterable on another thread, and this one failed there ({error}). "
                "Pass prefetch=False to keep it on yours."
            ) from error

    return read()
