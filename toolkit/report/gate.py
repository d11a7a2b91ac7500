"""Whether a report is worse than a baseline, beyond both noise and a threshold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from toolkit.batches import format_batches
from toolkit.errors import BadInput
from toolkit.report import statistics, words
from toolkit.report.schema import BatchTimes, Report, Row
from toolkit.report.stalls import slowest_first_calls
from toolkit.report.verdict import inaccuracy
from toolkit.report.words import number

MAX_SLOWDOWN = 0.1
ONE_SIZE = 1.5  # times the threshold, since one size in many is off by chance more often than all are
TAIL_FACTOR = 2  # a p99 or a first call rests on very few samples
TAIL_EXCESS_MS = 2
STALL_EXCESS_MS = 10
MATCHED_DROP = 0.01


@dataclass(frozen=True)
class Regression:
    row: str
    kind: Literal["latency", "stall", "accuracy", "status"]
    sentence: str


@dataclass(frozen=True)
class Gate:
    compared: int  # rows
    max_slowdown: float
    regressions: tuple[Regression, ...]
    warnings: tuple[str, ...]

    @property
    def summary(self) -> str:
        count, rows = len(self.regressions), f"{self.compared} row{'s' * (self.compared != 1)}"
        outcome = f"{count} regression{'s' * (count > 1)}" if count else "No regression"
        return f"{outcome} against the baseline in {rows}, beyond noise and {100 * self.max_slowdown:g}%."


def check(old: Report, new: Report, max_slowdown: float = MAX_SLOWDOWN) -> Gate:
    now, found, absent, compared = {row.name: row for row in new.rows}, [], [], 0
    chosen = old.verdict.recommended.name if old.complete and old.verdict.recommended else None
    same_traffic = old.settings.traffic == new.settings.traffic
    for before in old.measured:
        after = now.get(before.name)
        if after and after.status == "ok":
            compared += bool(_sizes(before, after))
            found += [Regression(after.name, "latency", s) for s in _latency(before, after, max_slowdown)]
            if same_traffic:
                found += [Regression(after.name, "latency", s) for s in _replay(before, after, max_slowdown)]
            found += [Regression(after.name, "stall", s) for s in _stalls(before, after)]
            found += [Regression(after.name, "accuracy", s) for s in _accuracy(before, after, new)]
        elif after and after.status == "failed":
            found.append(Regression(after.name, "status", f"It ran before, and now fails: {after.reason}"))
        elif before.name == chosen and after:
            found.append(
                Regression(after.name, "status", f"It was recommended, and is skipped: {after.reason}")
            )
        else:
            absent.append(before)
    if not compared and not found:
        raise BadInput(
            "The report and the baseline have no measured row and batch size in common. "
            "Run wtk compare with the baseline's --backends, --precision and --batch."
        )
    warnings = [*differences(old, new)]
    if absent:
        warnings.append(f"Only the baseline measured {words.names(absent)}.")
    return Gate(compared, max_slowdown, tuple(found), tuple(warnings))


def differences(old: Report, new: Report, hardware: bool = True) -> Iterator[str]:
    """What makes two reports' figures less than comparable."""
    for what, was, now in [
        ("device", words.device(old), words.device(new)),
        ("CPU", *(f"{r.environment.cpu} with {r.environment.cores} cores" for r in (old, new))),
        ("driver", old.environment.driver, new.environment.driver),
    ]:
        if hardware and was != now and (what == "device" or old.settings.device == "cuda"):
            yield f"The hardware differs: the {what} was {was}, and is {now}."
    if old.inputs.sha256 != new.inputs.sha256:
        yield f"The inputs differ: {old.inputs.count} and {new.inputs.count} images, with other hashes."
    if words.subject(old) != words.subject(new):
        yield f"The models differ: {words.subject(old)} and {words.subject(new)}."
    if (sizes := [format_batches(r.settings.batches) for r in (old, new)])[0] != sizes[1]:
        yield f"The batch sizes differ: {sizes[0]} and {sizes[1]}."
    if old.settings.traffic != new.settings.traffic:
        yield "The traffic differs."
    if old.settings.threshold != new.settings.threshold:
        yield f"The score thresholds differ: {old.settings.threshold:g} and {new.settings.threshold:g}."
    if any(row.neighbours for row in (*old.rows, *new.rows)):
        yield "Another process was on the GPU during one of the runs."


def _sizes(before: Row, after: Row) -> list[tuple[BatchTimes, BatchTimes]]:
    return [(old, new) for old in before.batches for new in after.batches if old.batch == new.batch]


def _beyond_noise(old: Sequence[float] | np.ndarray, new: Sequence[float] | np.ndarray) -> bool:
    """Intervals alone shrink with the count, and two processes differ by more than they show."""
    apart = statistics.interval(new, np.median)[0] > statistics.interval(old, np.median)[1]
    return apart and bool(np.percentile(new, 25) > np.percentile(old, 75))


def _change(what: str, old: float, new: float) -> str:
    return f"{what} rose from {number(old)} to {number(new)} ms ({new / old - 1:+.0%})."


def _latency(before: Row, after: Row, threshold: float) -> Iterator[str]:
    pairs = _sizes(before, after)
    medians = [(float(np.median(old.samples_ms)), float(np.median(new.samples_ms))) for old, new in pairs]
    rises = [
        (new / old - 1 if _beyond_noise(was.samples_ms, now.samples_ms) else 0, now.batch, old, new)
        for (was, now), (old, new) in zip(pairs, medians, strict=True)
    ]
    slower = [rise for rise in rises if rise[0] > threshold]
    # A plain row waits on the CPU, whose speed wanders from one size to the next.
    if slower and (
        2 * len(slower) > len(rises) or (after.mode == "tuned" and max(slower)[0] > ONE_SIZE * threshold)
    ):
        _, batch, old, new = max(slower)
        also = f" Batch {format_batches(rise[1] for rise in slower)} are slower." if len(slower) > 1 else ""
        yield _change(f"The median at batch {batch}", old, new) + also
        return
    if before.rotation and after.rotation and len(pairs) == len(before.batches) == len(after.batches) > 1:
        rounds = [
            np.reshape(r.samples_ms, (-1, len(pairs))).mean(axis=1) for r in (before.rotation, after.rotation)
        ]
        old, new = (float(np.median(each)) for each in rounds)
        if new > old * (1 + ONE_SIZE * threshold) and _beyond_noise(*rounds):
            yield _change("A call with the sizes in rotation", old, new)
    for was, now in pairs:
        if (
            was.p99_interval_ms
            and now.p99_interval_ms
            and _tail_grew(was.p99_interval_ms[1], now.p99_interval_ms[0])
        ):
            yield _change(f"The p99 at batch {now.batch}", was.p99_ms, now.p99_ms)
            return


def _tail_grew(old: float, new: float, excess_ms: float = TAIL_EXCESS_MS) -> bool:
    return new > TAIL_FACTOR * old and new - old > excess_ms


def _replay(before: Row, after: Row, threshold: float) -> Iterator[str]:
    if before.replay and after.replay:
        # Call by call, since both made the same calls.
        count = min(len(before.replay.samples_ms), len(after.replay.samples_ms))
        old, new = (np.array(row.samples_ms[:count]) for row in (before.replay, after.replay))
        allowed = threshold if after.mode == "tuned" else ONE_SIZE * threshold
        if np.median(new / old) > 1 + allowed and _beyond_noise([1.0], new / old):
            yield f"The traffic's calls take {np.median(new / old) - 1:.0%} longer, at the median."


def _stalls(before: Row, after: Row) -> Iterator[str]:
    earlier = {call.batch: call for call in slowest_first_calls(before)}
    pairs = [(earlier[call.batch], call) for call in slowest_first_calls(after) if call.batch in earlier]
    fresh = [
        (old, new)
        for old, new in pairs
        if new.stalls and not old.stalls and _tail_grew(old.ms, new.ms, STALL_EXCESS_MS)
    ]
    was, now = (sum(pair[side].ms for pair in pairs if pair[0].stalls) for side in (0, 1))
    if fresh:
        old, new = max(fresh, key=lambda pair: pair[1].ms)
        sizes = format_batches(call.batch for _, call in fresh)
        yield f"It now stalls at batch {sizes}, for up to {number(new.ms)} ms where it took {number(old.ms)}."
    elif _tail_grew(was, now, STALL_EXCESS_MS):
        yield _change("The time lost to stalls", was, now)


def _accuracy(before: Row, after: Row, new: Report) -> Iterator[str]:
    was, now = before.accuracy, after.accuracy
    if was is None or was.matched is None:
        return
    if now is None or now.matched is None:
        yield "Its results were verified, and no longer are."
        return
    # Images repeat until every size has run, so one borderline box can be counted many times.
    boxes = (now.paired + now.missed + now.extra) * min(1, new.inputs.count / sum(new.settings.batches))
    drop = was.matched - now.matched
    if drop > MATCHED_DROP and (drop * boxes > 1.5 or inaccuracy(after, new.settings)):
        yield f"Its agreement with the reference fell from {was.matched:.1%} to {now.matched:.1%}."
    if was.map is not None and now.map is not None and was.map - now.map > new.settings.max_map_drop:
        yield f"Its mAP fell from {was.map:.2f} to {now.map:.2f}."
