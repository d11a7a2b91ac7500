"""Whether a configuration kept up with requests or cameras' frames that arrived at a given rate."""

from collections.abc import Iterator, Sequence

from toolkit.records.formatting import counted, number
from toolkit.records.schema import BudgetName, Load

Fault = tuple[BudgetName, float, str]  # with how many times over it is, and a sentence

MOST_DROPPED = 0.01
_LATE = 0.5  # of the budget


def amount(load: Load) -> str:
    return counted(load.cameras.count, "camera") if load.cameras else f"{number(load.rate)} requests/s"


def faults(load: Load, limit_ms: float | None) -> Iterator[Fault]:
    at = f"{'With' if load.cameras else 'At'} {amount(load)}"
    if load.cameras and (dropped := load.cameras.dropped) >= MOST_DROPPED:
        yield "rate", 2 / (1.001 - dropped), f"{at} it drops {dropped:.1%} of the frames."
    elif load.refused:
        yield "rate", 2 / (1.001 - load.refused), f"{at} it refuses {load.refused:.1%} of them."
    elif load.growing:
        yield "rate", 2, f"{at} its queue keeps growing."
    if limit_ms and load.p99_ms > limit_ms:
        tail = "p99" if load.p99_interval_ms else f"slowest of {load.requests}"
        text = f"{at} its {tail} is {number(load.p99_ms)} ms, over the p99 budget of {limit_ms:g} ms."
        yield "p99", load.p99_ms / limit_ms, text
    if is_late(load, limit_ms) and not load.cameras:  # their readers are part of what is deployed
        text = f"{at} the generator itself ran {number(load.late_ms)} ms late, so that run proves nothing."
        yield "rate", 1.01, f"{text} Free some cores, or lower the rate."


def is_late(load: Load, limit_ms: float | None) -> bool:
    return load.late_ms > _LATE * (limit_ms or max(load.p99_ms, 10))


def holds(load: Load, limit_ms: float | None) -> bool:
    return not any(faults(load, limit_ms))


def deciding(loads: Sequence[Load], limit_ms: float | None) -> Load:
    """The highest rate that held, or else the lowest that was tried."""
    return next((load for load in reversed(loads) if holds(load, limit_ms)), loads[0])
