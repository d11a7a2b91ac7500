"""How one row can have got worse, beyond both noise and a threshold. Each rule yields sentences."""

from collections.abc import Iterator, Sequence

import numpy as np

from toolkit.analysis import loads
from toolkit.analysis.stalls import slowest_first_calls
from toolkit.analysis.verdict import inaccuracy
from toolkit.package.batches import format_batches
from toolkit.records import statistics
from toolkit.records.formatting import number
from toolkit.records.schema import BatchTimes, Load, Replay, Report, Row

ALONE = 1.5  # times the threshold, for a single figure, which is noisier than many that agree
DOUBLED = 2  # a p99, a first call or a cold start rests on very few samples
TAIL_EXCESS_MS = 2
STALL_EXCESS_MS = 10
LONE_STALL_EXCESS_MS = 50
START_EXCESS_S = 5
MEMORY_FACTOR, MEMORY_EXCESS_MB = 1.25, 256
MATCHED_DROP = 0.01

Times = Sequence[float] | np.ndarray


def unsteadiness(before: Row, after: Row) -> float:
    """Noise between runs, estimated as twice the drift of a size's median within a run."""
    spans = []
    for row in (before, after):
        thirds = [np.array_split(times.samples_ms, 3) for times in row.batches if len(times.samples_ms) >= 15]
        medians = np.array([[np.median(part) for part in parts] for parts in thirds]).reshape(-1, 3)
        spans.append(float(np.mean(medians.max(axis=1) / medians.min(axis=1) - 1)) if thirds else 0)
    # Noise does not move every size by the same share.
    ratios = [
        float(np.median(new.samples_ms) / np.median(old.samples_ms)) for old, new in _pairs(before, after)
    ]
    return 2 * min(max(spans), max(ratios) / min(ratios) - 1 if len(ratios) > 2 else np.inf)


def _pairs(before: Row, after: Row) -> list[tuple[BatchTimes, BatchTimes]]:
    earlier = {times.batch: times for times in before.batches}
    return [(earlier[times.batch], times) for times in after.batches if times.batch in earlier]


def _rose(old: Times, new: Times, threshold: float) -> bool:
    """Intervals alone shrink with the count, so the quartiles must be apart too."""
    return bool(
        np.median(new) > (1 + threshold) * np.median(old)
        and np.percentile(new, 25) > np.percentile(old, 75)
        and statistics.interval(new, np.median)[0] > statistics.interval(old, np.median)[1]
    )


def _mean_rose(old: Times, new: Times, threshold: float) -> bool:
    """Many slow calls that leave the median alone. The whole rise must lie between the intervals."""
    return bool(
        np.mean(new) > (1 + threshold) * np.mean(old)
        and statistics.interval(new, np.mean)[0] > (1 + threshold) * statistics.interval(old, np.mean)[1]
    )


def _doubled(old: float, new: float, excess: float) -> bool:
    return new > DOUBLED * old and new - old > excess


def _tail_rose(old: BatchTimes | Replay | Load, new: BatchTimes | Replay | Load) -> bool:
    was, now = old.p99_interval_ms, new.p99_interval_ms
    return bool(was and now and _doubled(was[1], now[0], TAIL_EXCESS_MS))


def _change(what: str, old: float | np.floating, new: float | np.floating, unit: str = "ms") -> str:
    return f"{what} rose from {number(float(old))} to {number(float(new))} {unit} ({new / old - 1:+.0%})."


def latency(before: Row, after: Row, threshold: float) -> Iterator[str]:
    pairs = _pairs(before, after)
    for what, statistic, rose in (("median", np.median, _rose), ("mean", np.mean, _mean_rose)):
        rises = [
            (float(statistic(new.samples_ms) / statistic(old.samples_ms)), new.batch)
            for old, new in pairs
            if rose(old.samples_ms, new.samples_ms, threshold)
        ]
        ratio, batch = max(rises, default=(1, 0))
        # A plain row waits on the CPU, whose speed wanders from one size to the next.
        if 2 * len(rises) > len(pairs) or (after.mode == "tuned" and ratio > 1 + ALONE * threshold):
            also = f" It is slower at sizes {format_batches(size for _, size in rises)}." * (len(rises) > 1)
            was = next(statistic(old.samples_ms) for old, _ in pairs if old.batch == batch)
            yield _change(f"The {what} at batch {batch}", was, was * ratio) + also
            return
    if before.rotation and after.rotation and len(pairs) == len(before.batches) == len(after.batches) > 1:
        rotations = (before.rotation, after.rotation)
        old, new = (np.reshape(each.samples_ms, (-1, len(pairs))).mean(axis=1) for each in rotations)
        if _rose(old, new, ALONE * threshold):
            yield _change("A call with mixed batch sizes", np.median(old), np.median(new))
    if tails := [pair for pair in pairs if _tail_rose(*pair)]:
        yield _change(f"The p99 at batch {tails[0][1].batch}", tails[0][0].p99_ms, tails[0][1].p99_ms)


def replay(before: Row, after: Row, threshold: float) -> Iterator[str]:
    """For two rows that made the same calls."""
    if before.replay and after.replay:
        count = min(len(before.replay.samples_ms), len(after.replay.samples_ms))
        ratios = np.divide(after.replay.samples_ms[:count], before.replay.samples_ms[:count])
        if _rose([1.0], ratios, threshold if after.mode == "tuned" else ALONE * threshold):
            yield f"The traffic's calls take {np.median(ratios) - 1:.0%} longer, at the median."
        elif _tail_rose(before.replay, after.replay):
            yield _change("The p99 on the traffic", before.replay.p99_ms, after.replay.p99_ms)
        elif _mean_rose([1.0], ratios, ALONE * threshold):
            yield _change("The mean on the traffic", before.replay.mean_ms, after.replay.mean_ms)


def load(before: Row, after: Row, new: Report, threshold: float) -> Iterator[str]:
    """For two rows that met the same arrivals. Both are held to the new budget."""
    if not (before.load and after.load):
        return
    limit = new.settings.budgets.p99_ms
    was, now = (loads.deciding(row.load, limit) for row in (before, after))
    if not loads.holds(was, limit):
        return
    if not loads.holds(now, limit):
        yield f"It no longer keeps up. {' '.join(text for *_, text in loads.faults(now, limit))}"
    elif now.rate * (1 + ALONE * threshold) < was.rate:
        earlier = was.cameras.count if was.cameras else number(was.rate)
        yield f"Its highest rate fell from {earlier} to {loads.amount(now)}."
    elif now.rate == was.rate and _tail_rose(was, now):
        yield _change(f"The p99 at {loads.amount(now)}", was.p99_ms, now.p99_ms)


def stalls(before: Row, after: Row) -> Iterator[str]:
    earlier = {call.batch: call for call in slowest_first_calls(before)}
    pairs = [(earlier[call.batch], call) for call in slowest_first_calls(after) if call.batch in earlier]
    fresh = [
        (new.ms - old.ms, new.batch)
        for old, new in pairs
        if new.stalls and not old.stalls and _doubled(old.ms, new.ms, STALL_EXCESS_MS)
    ]
    was, now = (sum(pair[side].ms for pair in pairs if pair[0].stalls) for side in (0, 1))
    if len(fresh) > 1 or (fresh and fresh[0][0] > LONE_STALL_EXCESS_MS):
        sizes = format_batches(batch for _, batch in fresh)
        yield f"It now stalls at batch {sizes}: a first call takes up to {number(max(fresh)[0])} ms more."
    elif _doubled(was, now, LONE_STALL_EXCESS_MS):
        yield _change("The time lost to stalls", was, now)


def resources(before: Row, after: Row) -> Iterator[str]:
    if (before.batches[-1].batch, before.partial) != (after.batches[-1].batch, after.partial):
        return
    if before.cold and after.cold and _doubled(before.cold.ready_s, after.cold.ready_s, START_EXCESS_S):
        yield _change("A restart", before.cold.ready_s, after.cold.ready_s, "s")
    if before.gpu_memory and after.gpu_memory and not after.neighbours:
        was, now = before.gpu_memory.peak_mb, after.gpu_memory.peak_mb
        if was > 0 and now > max(MEMORY_FACTOR * was, was + MEMORY_EXCESS_MB):
            yield _change("Peak GPU memory", was, now, "MB")


def accuracy(before: Row, after: Row, new: Report) -> Iterator[str]:
    was, now = before.known_accuracy, after.known_accuracy
    if was is None or was.matched is None:
        return
    if now is None or now.matched is None:
        yield "Its results were verified, and no longer are."
        return
    # Images repeat until every size has run, so one borderline box can be counted many times.
    boxes = (now.paired + now.missed + now.extra) * min(1, new.inputs.count / sum(new.settings.batches))
    drop = was.matched - now.matched
    on_same_images = before.only_size == after.only_size
    if on_same_images and drop > MATCHED_DROP and (drop * boxes > 1.5 or inaccuracy(after, new.settings)):
        yield f"Its agreement with the reference fell from {was.matched:.1%} to {now.matched:.1%}."
    elif (fault := inaccuracy(after, new.settings)) and not inaccuracy(before, new.settings):
        yield f"It is no longer correct. {fault}"
    elif on_same_images and was.map and now.map is not None and was.map - now.map > new.settings.max_map_drop:
        yield f"Its mAP fell from {was.map:.2f} to {now.map:.2f}."
