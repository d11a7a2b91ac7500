"""The best row so far, and whether another can still beat it."""

from toolkit.analysis.budgets import tail_ms
from toolkit.records.narrowing import narrowed
from toolkit.records.schema import BatchTimes, Report, Row

MARGIN = 1.2  # allows for some difference between two processes that run the same row


def leader_of(report: Report) -> Row | None:
    """It is correct and inside every budget."""
    return next((row for row in report.measured if row.key == report.verdict.provisional), None)


def beats(leader: Row, rival: Row, p99_ms: float | None) -> bool:
    """Whether even the rival's fastest call is too slow, at every batch size that it ran."""

    def limit_ms(times: BatchTimes) -> float:
        slower = MARGIN * 1000 * times.batch / times.images_per_s
        # Where its own tail breaks the budget, a slower but steadier row may still win.
        return max(slower, p99_ms) if p99_ms and tail_ms(times) > p99_ms else slower

    pairs = zip(narrowed(leader, rival).batches, rival.batches, strict=True)
    return all(min(theirs.samples_ms) > limit_ms(own) for own, theirs in pairs)
