"""Where a comparison's time went."""

from collections.abc import Sequence

from toolkit.records.formatting import NONE, clock, counted, number
from toolkit.records.schema import Report, Row, Step
from toolkit.report.document import Table

_STAGES = {"export": "export", "engine": "engines", "reference": "reference"}


def _covered_s(steps: Sequence[Step]) -> float:
    """Time in which any of them ran. They are in order of their starts."""
    total = reached = 0.0
    for step in steps:
        total += max(0, step.end_s - max(reached, step.start_s))
        reached = max(reached, step.end_s)
    return total


def summary(report: Report) -> str:
    names = _STAGES | {"row": counted(sum(step.kind == "row" for step in report.steps), "configuration")}
    stages = {name: [step for step in report.steps if step.kind == kind] for kind, name in names.items()}
    parts = [f"{name} {clock(_covered_s(steps))}" for name, steps in stages.items() if steps]
    return f"Took {clock(max(step.end_s for step in report.steps))}: {', '.join(parts)}."


def _inside(row: Row) -> list[str]:
    """The first call of all belongs to the start."""
    series = [*row.batches, *(times for each in row.sizes for times in each.batches)]
    firsts = series[len(row.batches) :] or series
    first_ms = sum(sum(times.first_calls_ms) for times in firsts) - firsts[0].first_calls_ms[0]
    warm_ms = sum(row.mixed.samples_ms) + sum(sum(times.samples_ms) for times in series)
    return [number(row.cold.ready_s if row.cold else None), number(first_ms / 1000), number(warm_ms / 1000)]


def table(report: Report) -> Table:
    measured = {row.name: row for row in report.measured}
    rows = [
        [step.name, clock(step.start_s), number(step.seconds)]
        + (_inside(measured[step.name]) if step.name in measured else [NONE] * 3)
        for step in report.steps
    ]
    note = f"{summary(report)} Steps that begin together ran side by side. "
    note += "A restart's imports may have run before its step began."
    headers = ["Step", "Began", "Seconds", "Restart", "First calls", "Warm calls"]
    return Table("Where the time went", headers, rows, note)
