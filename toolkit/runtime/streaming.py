"""`Detector.stream`: threads decode the next batches while this one runs."""

import gc
import logging
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from types import GeneratorType, ModuleType
from typing import TypeVar

from toolkit.errors import BadInput
from toolkit.runtime.conveyor import Conveyor
from toolkit.runtime.detections import NOTHING, Detections, unread
from toolkit.runtime.preparing import Prepared

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_Entry = Prepared | BaseException


@dataclass(frozen=True)
class Started:
    """A batch that may still be running."""

    finish: Callable[[], list[Detections]]
    release: Callable[[], object] = tuple


Start = Callable[[Sequence[Prepared]], Started]


class Results(Iterator[Detections]):
    """One result for each image, in order."""

    def __init__(self, conveyor: Conveyor, start: Start, nothing: Detections = NOTHING) -> None:
        """`nothing` has the fields of an image that cannot be read."""
        # A generator that held `self` would outlive a loop that breaks off.
        self._conveyor, self._results = conveyor, _results(conveyor, start, nothing)

    @property
    def waited_s(self) -> float:
        """How long inference has stood still for want of decoded images."""
        return self._conveyor.waited_s

    def __next__(self) -> Detections:
        return next(self._results)

    def close(self) -> None:
        """Stop decoding. Dropping the last reference does the same."""
        self._results.close()


def _results(conveyor: Conveyor, start: Start, nothing: Detections) -> Generator[Detections, None, None]:
    """Each batch is started before the one ahead of it is collected, so the GPU never waits for Python."""
    running: deque[tuple[list[BaseException | None], Started]] = deque()

    def collect() -> Iterator[Detections]:
        errors, started = running.popleft()
        try:
            found = iter(started.finish())
        finally:
            started.release()
        for error in errors:
            if error and not isinstance(error, BadInput):
                raise error
            if error:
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


def is_bound_to_thread(source: Iterable[object]) -> bool:
    """Whether it reads from SQLite or from a `tee`, which fail when a second thread uses them."""
    sqlite = sys.modules.get("sqlite3")
    bound: tuple[type, ...] = (type(tee(())[0]), *((sqlite.Connection, sqlite.Cursor) if sqlite else ()))
    level: list[object] = [source]
    for _ in range(5):
        names = [
            (each.gi_frame.f_globals, each.gi_code)
            for each in level
            if isinstance(each, GeneratorType) and each.gi_frame
        ]
        level += [scope.get(name) for scope, code in names for name in code.co_names]
        if any(isinstance(each, bound) for each in level):
            return True
        data = (each for each in level if not (callable(each) or isinstance(each, ModuleType)))
        level = [held for each in islice(data, 1000) for held in gc.get_referents(each)[:100]]
    return False


def on_callers_cuda_stream(items: Iterable[Item]) -> Iterator[Item]:
    """PyTorch's current stream belongs to a thread, and another thread is to read `items`."""
    torch = sys.modules.get("torch")
    current = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None

    def read() -> Iterator[Item]:
        if torch and current:
            torch.cuda.set_stream(current)
        yield from items

    return read()
