"""How long the rest of a comparison will take."""

from collections.abc import Mapping, Sequence
from statistics import mean

from toolkit.measure.timeline import Timeline
from toolkit.records.schema import RowKey

# Seconds for a glance on a data centre GPU, between those of a small detector and a large one.
_USUAL_S = {
    ("trt", "tuned"): 5,
    ("trt", "plain"): 18,
    ("ort", "tuned"): 10,
    ("ort", "plain"): 10,
    ("torch", "tuned"): 9,
    ("torch", "plain"): 18,
}
_WHOLE_OVER_GLANCE = 2  # on the CPU, where the first row is all that tells the model's pace


def _usual_s(row: RowKey) -> float:
    return _USUAL_S[row.backend, row.mode] if row.device == "cuda" else 1


def expected_s(row: RowKey, took_s: Mapping[RowKey, float]) -> float:
    """By the rows that are most like it. The first of `took_s` was measured whole, and is like no other."""
    first, *later = took_s
    # TensorRT compiles in a plain row and not in a tuned one, so neither says anything of the other.
    same_backend = [
        each
        for each in later
        if each.backend == row.backend and (row.backend != "trt" or each.mode == row.mode)
    ]
    same_mode = [each for each in same_backend if each.mode == row.mode]
    if like := same_mode or same_backend or (later if row.device == "cpu" else []):
        return _usual_s(row) * mean(took_s[each] / _usual_s(each) for each in like)
    return _usual_s(row) if row.device == "cuda" else took_s[first] / _WHOLE_OVER_GLANCE


def seconds_left(took_s: Mapping[RowKey, float], waiting: Sequence[RowKey], running_s: float = 0) -> float:
    """The first of `waiting` has been running for so long. One that is overdue may be as late again."""
    current, *others = (expected_s(row, took_s) for row in waiting)
    return max(current - running_s, running_s - current, 1) + sum(others)


def with_time_left(text: str, rows: Sequence[RowKey], timeline: Timeline) -> str:
    """From the end of the first row until that of the last."""
    ended = {step.name: step.seconds for step in timeline.steps if step.kind == "row"}
    took_s = {row: ended[row.name] for row in rows if row.name in ended}
    if not (took_s and (waiting := [row for row in rows if row not in took_s])):
        return text
    seconds = seconds_left(took_s, waiting, timeline.now() - timeline.last_end_s)
    amount = (
        f"{seconds / 60:.0f} min" if seconds > 100 else f"{round(seconds, -1 if seconds > 20 else 0):.0f} s"
    )
    return f"[about {amount} left] {text}"
