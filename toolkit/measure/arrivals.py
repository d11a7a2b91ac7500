"""Sending single requests at Poisson times, as MLPerf's Server scenario does."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.errors import Overloaded
from toolkit.records import statistics
from toolkit.records.schema import Load

_CLOSE_ENOUGH = 1.06  # the lowest rate that failed, over the highest that held
_MOST_TRIALS = 12


@dataclass(frozen=True)
class RequestTimes:
    """Seconds from its start, for each request."""

    rate: float
    due: np.ndarray
    sent: np.ndarray
    done: np.ndarray  # NaN if it was refused
    is_cut: bool  # some were still waiting long after the last was sent, and count as done then


def send(
    submit: Callable[[Any], Future],
    inputs: Sequence[object],
    rate: float,
    seconds: float,
    alive: Callable[[], None],
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> RequestTimes:
    """The times are fixed beforehand, so a slow answer never holds back the next request."""
    due = np.random.default_rng(0).exponential(1 / rate, max(1, round(rate * seconds))).cumsum()
    sent, done = due.copy(), np.full_like(due, np.nan)
    waiting: dict[int, Future] = {}
    errors: list[BaseException] = []

    def finish(index: int, future: Future) -> None:
        done[index] = clock() - start
        if not future.cancelled() and (error := future.exception()):
            errors.append(error)
        del waiting[index]

    start = reported = clock()
    for index, at in enumerate(map(float, due)):
        if (early := start + at - clock()) > 0:
            sleep(early)
        sent[index] = (now := clock()) - start
        try:
            waiting[index] = future = submit(inputs[index % len(inputs)])
        except Overloaded:
            continue
        finally:
            if now - reported > 5:
                alive()
                reported = now
        future.add_done_callback(functools.partial(finish, index))
    patience = clock() + seconds
    while waiting and clock() < patience:
        sleep(0.005)
    cancelled = [future.cancel() for future in reversed(waiting.copy().values())]
    while waiting:
        sleep(0.005)
    if errors:
        raise errors[0]
    return RequestTimes(rate, due, sent, done, any(cancelled))


def summarise(trial: RequestTimes, batches: Counter[int]) -> Load:
    answered = ~np.isnan(trial.done)
    ms = 1000 * (trial.done - trial.due)[answered]
    interval = statistics.p99_interval(ms.tolist())
    return Load(
        rate=trial.rate,
        requests=len(trial.due),
        p50_ms=round(float(np.median(ms)), 4),
        p99_ms=round(float(np.percentile(ms, 99 if interval else 100, method="higher")), 4),
        p99_interval_ms=interval,
        refused=float(1 - answered.mean()),
        batches=dict(sorted(batches.items())),
        growing=trial.is_cut or _keeps_growing(ms, 1000 * trial.due[-1]),
        late_ms=round(1000 * float(np.percentile(trial.sent - trial.due, 99)), 4),
    )


def _keeps_growing(ms: np.ndarray, whole_ms: float) -> bool:
    """Latency rises through every quarter, by at least what 1% too many requests would add."""
    if len(ms) < 20:
        return False
    quarters = [np.median(part) for part in np.array_split(ms, 4)]
    is_steep = quarters[-1] > max(2 * quarters[0], quarters[0] + 0.0075 * whole_ms)
    return bool(is_steep and (np.diff(quarters) > 0).all())


def search(run: Callable[[float], Load], holds: Callable[[Load], bool], capacity: float) -> list[Load]:
    """Rates that close in on the highest that holds. `capacity` is a guess at the most that can be done."""
    loads, rate, held, failed = list[Load](), capacity / 4, 0.0, np.inf
    while len(loads) < _MOST_TRIALS and failed > _CLOSE_ENOUGH * held and (held or len(loads) < 3):
        load = run(float(f"{rate:.3g}"))
        if not (holds(load) or load.refused or load.growing):  # one hold-up would cap the whole search
            load = run(load.rate)
        loads.append(load)
        held, failed = (load.rate, failed) if holds(load) else (held, load.rate)
        rate = 1.6 * held if failed == np.inf else (held * failed) ** 0.5 or failed / 3
    return sorted(loads, key=lambda load: load.rate)
