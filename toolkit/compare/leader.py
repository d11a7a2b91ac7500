"""The best row so far, and the times at which another cannot beat it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolkit.analysis.budgets import tail_ms
from toolkit.records.schema import BatchTimes, Report, RowKey

MARGIN = 1.2  # allows for some difference between two processes that run the same row


@dataclass(frozen=True)
class Leader:
    """It is correct and inside every budget. A row whose fastest call is over its limit cannot win there."""

    row: RowKey
    limits_ms: Mapping[tuple[int | None, int], float]  # by input size, or None for their mix, and batch size
    mixed_ms: float

    def hopeless_ms(self, variant: int | None, batch: int) -> float:
        return self.limits_ms.get((variant, batch), self.limits_ms[None, batch])

    def beats(self, batches: Sequence[BatchTimes]) -> tuple[int, ...]:
        return tuple(
            each.batch for each in batches if min(each.samples_ms) > self.hopeless_ms(None, each.batch)
        )


def leader_of(report: Report) -> Leader | None:
    row = next((row for row in report.measured if row.key == report.verdict.provisional), None)
    if row is None or not report.settings.adaptive:
        return None
    p99_ms = report.settings.budgets.p99_ms

    def limit_ms(times: BatchTimes) -> float:
        slower = MARGIN * 1000 * times.batch / times.images_per_s
        # Where its own tail breaks the budget, a slower but steadier row may still win.
        return max(slower, p99_ms) if p99_ms and tail_ms(times) > p99_ms else slower

    series = {None: row.batches} | {at: each.batches for at, each in enumerate(row.sizes)}
    limits = {(at, times.batch): limit_ms(times) for at, batches in series.items() for times in batches}
    return Leader(row.key, limits, MARGIN * row.mixed.mean_ms)
