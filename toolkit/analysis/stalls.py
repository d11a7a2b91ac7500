"""First calls that take far longer than warm ones."""

from dataclasses import dataclass

from toolkit.package.literals import Size
from toolkit.records.schema import BatchTimes, Row

FACTOR = 2
MIN_EXCESS_MS = 2  # less than this is lost in a scheduler's noise


@dataclass(frozen=True)
class FirstCall:
    """The slowest of the first calls at one batch size."""

    batch: int
    call: int  # counted from 1
    ms: float
    warm_ms: float
    size: Size | None = None  # the input size, if there are several

    @property
    def ratio(self) -> float:
        return self.ms / self.warm_ms

    @property
    def stalls(self) -> bool:
        return self.ratio > FACTOR and self.ms - self.warm_ms > MIN_EXCESS_MS


def first_call(times: BatchTimes, size: Size | None = None) -> FirstCall:
    slowest = max(times.first_calls_ms)
    return FirstCall(times.batch, times.first_calls_ms.index(slowest) + 1, slowest, times.p50_ms, size)


def worst_sizes(row: Row) -> list[tuple[BatchTimes, Size | None]]:
    """For each batch size, the input size whose first calls were worst."""
    if not row.sizes:
        return [(times, None) for times in row.batches]
    by_batch = zip(*([(times, each.size) for times in each.batches] for each in row.sizes), strict=True)
    return [max(pairs, key=lambda pair: first_call(*pair).ratio) for pairs in by_batch]


def slowest_first_calls(row: Row) -> list[FirstCall]:
    return [first_call(*pair) for pair in worst_sizes(row)]


def stalled_sizes(row: Row) -> list[Size]:
    return [each.size for each in row.sizes if any(first_call(times).stalls for times in each.batches)]
