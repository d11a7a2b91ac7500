"""First calls that take far longer than warm ones."""

from dataclasses import dataclass

from toolkit.records.schema import Row

FACTOR = 2
MIN_EXCESS_MS = 2  # less than this is lost in a scheduler's noise


@dataclass(frozen=True)
class FirstCall:
    """The slowest of the first calls at one size."""

    batch: int
    call: int  # counted from 1
    ms: float
    warm_ms: float

    @property
    def ratio(self) -> float:
        return self.ms / self.warm_ms

    @property
    def stalls(self) -> bool:
        return self.ratio > FACTOR and self.ms - self.warm_ms > MIN_EXCESS_MS


def slowest_first_calls(row: Row) -> list[FirstCall]:
    found = []
    for times in row.batches:
        slowest = max(times.first_calls_ms)
        found.append(FirstCall(times.batch, times.first_calls_ms.index(slowest) + 1, slowest, times.p50_ms))
    return found
