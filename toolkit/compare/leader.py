"""The best row so far, and whether another can still beat it."""

from toolkit.analysis.budgets import tail_ms
from toolkit.records.narrowing import narrowed
from toolkit.records.schema import BatchTimes, Report, Row

# These allow for the difference between two processes that run the same row.
CALL_MARGIN, DEVICE_MARGIN = 1.1, 1.05


def leader_of(report: Report) -> Row | None:
    """It is correct and inside every budget."""
    return report.row(report.verdict.provisional)


def beats(leader: Row, rival: Row, p99_ms: float | None) -> bool:
    """Whether the rival is too slow, at its best, to have the better throughput."""
    pairs = zip(narrowed(leader, rival).batches, rival.batches, strict=True)
    at_best = [(own, _at_best_ms(own, theirs)) for own, theirs in pairs]
    fitting = [own.images_per_s for own, _ in at_best if not p99_ms or tail_ms(own) <= p99_ms]
    if max(1000 * own.batch / ms for own, ms in at_best) < max(fitting, default=0):
        return True
    # Under a budget the best batch size may lie between those of the glance, so each of them must be lost.
    return all(ms > _limit_ms(own, p99_ms) for own, ms in at_best)


def _mean_ms(times: BatchTimes) -> float:
    return 1000 * times.batch / times.images_per_s


def _at_best_ms(own: BatchTimes, theirs: BatchTimes) -> float:
    """With CUDA graphs on both sides the host's part is the same code, and the GPU's is far steadier."""
    if own.device_p50_ms and theirs.device_p50_ms:
        return max(_mean_ms(own) - own.device_p50_ms, 0) + theirs.device_p50_ms / DEVICE_MARGIN
    return theirs.p50_ms / CALL_MARGIN


def _limit_ms(own: BatchTimes, p99_ms: float | None) -> float:
    """Where the leader's own tail breaks the budget, a slower but steadier row may still win."""
    return max(_mean_ms(own), p99_ms) if p99_ms and tail_ms(own) > p99_ms else _mean_ms(own)
