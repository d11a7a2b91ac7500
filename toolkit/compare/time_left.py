"""How long the rest of a comparison will take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from toolkit.measure.timeline import Timeline
from toolkit.records.schema import RowKey, Step

# Seconds for a glance on a data centre GPU, between those of a small detector and a large one.
_GLANCE_S = {
    ("trt", "tuned"): 10,
    ("trt", "plain"): 18,
    ("trt", "given"): 18,
    ("ort", "tuned"): 11,
    ("ort", "plain"): 11,
    ("torch", "tuned"): 9,
    ("torch", "plain"): 18,
}
_AFTER_STALLS_S = 6  # a row that was cut short has no more left once its stalls are over; each takes longer
_ENDING_S = 3  # the last row's accuracy, and the page


@dataclass(frozen=True)
class Ahead:
    """A row that is still to come."""

    row: RowKey
    is_partial: bool = True
    build_s: float = 0  # of its engines, where that is minutes


def expected_s(ahead: Ahead, took_s: Mapping[RowKey, float]) -> float:
    """By the rows that are most like it, or else by the first, which was measured whole."""
    row, (first, *later) = ahead.row, took_s
    # TensorRT compiles in a plain row and not in a tuned one, so neither says anything of the other.
    kin = [
        each
        for each in later
        if each.backend == row.backend and (each.mode == row.mode or row.backend != "trt")
    ]
    if like := [each for each in kin if each.precision == row.precision] or kin:
        return _usual_s(row) * mean(took_s[each] / _usual_s(each) for each in like)
    if row.device == "cpu":
        return mean(took_s[each] for each in later) if later else took_s[first] / 2
    return _usual_s(row) + (0 if ahead.is_partial else took_s[first])


def _usual_s(row: RowKey) -> float:
    return _GLANCE_S[row.backend, row.mode] if row.device == "cuda" else 1


def seconds_left(
    took_s: Mapping[RowKey, float],
    waiting: Sequence[Ahead],
    running_s: float = 0,
    rest_s: float | None = None,
) -> float:
    """The first of `waiting` has been running for so long. One that is overdue may be as late again.

    `rest_s` is what is left of that row, where its own progress tells.
    """
    current, *others = (expected_s(each, took_s) + each.build_s for each in waiting)
    return (abs(current - running_s) if rest_s is None else rest_s) + sum(others) + _ENDING_S


class TimeLeft:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._took_s = timeline, dict[RowKey, float]()
        self._waiting: Sequence[Ahead] = ()
        self._since_s = 0.0
        self._last_seen_s: dict[str, float] = {}  # each activity of the running row
        self._rests_s: dict[str, dict[str, float]] = {}  # by backend: how long a row went on after each

    def after(self, row: RowKey, waiting: Sequence[Ahead]) -> None:
        """`row` has just ended."""
        steps = self._timeline.steps
        own = next(step for step in reversed(steps) if step.kind == "row")
        self._took_s[row] = max(own.seconds - _built_during_s(own, steps), 0.1)
        self._waiting, self._since_s = waiting, self._timeline.now()
        if len(self._took_s) > 1:  # the first was measured whole, unlike those that follow
            self._rests_s[row.backend] = {each: self._since_s - at for each, at in self._last_seen_s.items()}
        self._last_seen_s = {}

    def seconds(self, activity: str) -> float:
        """Once the stalls are over, a row ends as soon as its kin did, however long those stalls took."""
        self._last_seen_s[activity] = now = self._timeline.now()
        current = self._waiting[0]
        rest_s = self._rests_s.get(current.row.backend, {}).get(activity, math.inf)
        is_ending = current.is_partial and rest_s < _AFTER_STALLS_S
        return seconds_left(self._took_s, self._waiting, now - self._since_s, rest_s if is_ending else None)

    def before(self, text: str) -> str:
        """The text, with the time left once that can be told."""
        if not self._waiting:
            return text
        seconds = self.seconds(text.rpartition(": ")[2])
        if seconds > 100:
            return f"[about {seconds / 60:.0f} min left] {text}"
        return f"[about {round(seconds, -1 if seconds > 20 else 0):.0f} s left] {text}"


def _built_during_s(row: Step, steps: Sequence[Step]) -> float:
    builds = [step for step in steps if step.kind == "engine" and step.start_s >= row.start_s]
    return max(step.end_s for step in builds) - builds[0].start_s if builds else 0
