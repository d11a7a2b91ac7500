"""The rows in turn, and how long the rest will take."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait

from toolkit.compare.leader import Leader
from toolkit.compare.measuring import RowRun, Shared
from toolkit.compare.preparation import Room
from toolkit.records.schema import Row, RowKey
from toolkit.system.progress import Progress, prefixed
from toolkit.system.tasks import Tasks


class RowQueue(Tasks):
    """Measures them in turn. With cores to spare, the next starts while the caller works on the last."""

    def __init__(self, shared: Shared, keys: Sequence[RowKey], room: Room, progress: Progress) -> None:
        super().__init__(lambda label, fraction=None: progress(self.with_time_left(label), fraction))
        self._shared, self._keys, self._ahead = shared, keys, 2 * room.beside_rows
        self._started: list[Future[Row]] = []
        self.leader: Leader | None = None

    def __iter__(self) -> Iterator[Row]:
        for at in range(len(self._keys)):
            self._start_up_to(at + max(1, self._ahead))
            row = self._started[at].result()
            self._start_up_to(at + 1 + self._ahead)
            yield row

    def _start_up_to(self, count: int) -> None:
        for at, key in list(enumerate(self._keys))[len(self._started) : count]:
            run = RowRun(self._shared, key, functools.partial(self._after, self._started[-1:]))
            title = f"{at + 1}/{len(self._keys)} {key.name}"
            self._started.append(self.start(functools.partial(_titled, run, title)))

    def _after(self, previous: Sequence[Future[Row]]) -> Leader | None:
        wait(previous)
        return self.leader

    def with_time_left(self, text: str) -> str:
        timeline = self._shared.timeline
        ended = {step.name: step for step in timeline.steps if step.kind == "row"}
        took = {key: ended[key.name].seconds for key in self._keys if key.name in ended}
        if not (seconds := seconds_left(took, [key for key in self._keys if key not in took])):
            return text
        return f"[{in_words(seconds - (timeline.now() - timeline.last_end_s))}] {text}"


def _titled(run: RowRun, title: str, progress: Progress) -> Row:
    return run.measure(prefixed(progress, title))


def _weight(row: RowKey) -> float:
    """Against a tuned row. Plain ones stall at each size, and TensorRT's compile kernels as they do."""
    if row.mode == "tuned" or row.device == "cpu":
        return 1
    return 3 if row.backend == "trt" else 1.3


def seconds_left(took_s: Mapping[RowKey, float], waiting: Sequence[RowKey]) -> float | None:
    """None until a row has ended."""
    if not took_s:
        return None
    return sum(took_s.values()) / sum(map(_weight, took_s)) * sum(map(_weight, waiting))


def in_words(seconds: float) -> str:
    return (
        f"about {round(seconds / 60)} min left"
        if seconds > 90
        else f"about {max(10, round(seconds, -1)):.0f} s left"
    )
