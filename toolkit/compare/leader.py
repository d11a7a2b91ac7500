"""The best row so far, and whether another can still beat it."""

from toolkit.analysis.budgets import tail_ms
from toolkit.records.narrowing import narrowed
from toolkit.records.schema import BatchTimes, Report, Row

MARGIN = 1.1  # allows for some difference between two processes that run the same row


def leader_of(report: Report) -> Row | None:
    """It is correct and inside every budget."""
    return next((row for row in report.measured if row.key == report.verdict.provisional), None)


def beats(leader: Row, rival: Row, p99_ms: float | None) -> bool:
    """Whether the rival's median calls are too slow for it to have the better throughput."""
    own = narrowed(leader, rival).batches
    fitting = [times.images_per_s for times in own if not p99_ms or tail_ms(times) <= p99_ms]
    if MARGIN * max(1000 * times.batch / times.p50_ms for times in rival.batches) < max(fitting, default=0):
        return True

    # Under a budget the best batch size may lie between those of the glance, so each of them must be lost.
    def limit_ms(times: BatchTimes) -> float:
        slower = MARGIN * 1000 * times.batch / times.images_per_s
        # Where its own tail breaks the budget, a slower but steadier row may still win.
        return max(slower, p99_ms) if p99_ms and tail_ms(times) > p99_ms else slower

    return all(theirs.p50_ms > limit_ms(times) for times, theirs in zip(own, rival.batches, strict=True))
