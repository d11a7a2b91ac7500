"""The ways to deploy a row, and the budgets that each one breaks."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from toolkit.accuracy.matching import LEAST_MAP
from toolkit.analysis import loads
from toolkit.records import statistics
from toolkit.records.formatting import number
from toolkit.records.schema import BatchTimes, BudgetName, Budgets, Interval, Load, Replay, Row, Settings


@dataclass(frozen=True)
class Breach:
    budget: BudgetName
    ratio: float  # of what was measured to what is allowed
    sentence: str


@dataclass(frozen=True)
class OperatingPoint:
    """A row at one batch size, on the traffic, or under load."""

    row: Row
    batch: int
    where: str  # "at batch 4"
    images_per_s: float
    timing: BatchTimes | Replay
    sizes: tuple[int, ...] = ()  # of a replay's calls
    breaches: tuple[Breach, ...] = ()
    load: Load | None = None  # what the p99 budget is held against, in place of `timing`
    rates: Interval | None = None  # with --rate max: the highest that held, and the next that was tried

    @functools.cached_property
    def interval(self) -> Interval:
        """Of `images_per_s`."""
        if self.rates:
            return self.rates
        if self.sizes:
            return statistics.replay_throughput_interval(self.sizes, self.timing.samples_ms)
        return statistics.throughput_interval(self.timing.samples_ms, self.batch)

    @property
    def tail_ms(self) -> float:
        return self.load.p99_ms if self.load else tail_ms(self.timing)

    @property
    def tail(self) -> str:
        count = len(self.timing.samples_ms)
        return "p99" if self.timing.p99_interval_ms else f"slowest of {count} calls"

    @property
    def miss(self) -> float:
        """1 inside the budgets; else how far outside them all together."""
        return math.prod(breach.ratio for breach in self.breaches)


def tail_ms(timing: BatchTimes | Replay) -> float:
    """What the p99 budget is held against."""
    return timing.p99_ms if timing.p99_interval_ms else max(timing.samples_ms)


def has_budgets(budgets: Budgets) -> bool:
    return budgets != Budgets()


def options(row: Row, settings: Settings) -> list[OperatingPoint]:
    limit = settings.budgets.p99_ms or math.inf
    sizes = [times for times in row.batches if not settings.eligible or times.batch in settings.eligible]
    sizes = sizes or list(row.batches)  # a partial row may have none of them
    common = (*_resources(row, settings), *_too_low(row, settings), *inaccuracies(row, settings))
    if settings.arrivals and row.load:
        option = _under_load(row, settings)
        return [replace(option, breaches=(*option.breaches, *common))]
    if settings.traffic and row.replay:
        # The traffic sets the sizes. The batch is then the best cap for whoever gathers the requests.
        fitting = [times for times in sizes if tail_ms(times) <= limit] or sizes[:1]
        batch = max(fitting, key=lambda times: times.images_per_s).batch
        found = [
            OperatingPoint(
                row, batch, "on this traffic", row.replay.images_per_s, row.replay, settings.traffic.sizes
            )
        ]
    else:
        found = [_at_one_size(row, times) for times in sizes]
    return [replace(option, breaches=(*_latency(option, limit), *common)) for option in found]


def merit(option: OperatingPoint) -> tuple[float, float]:
    """Sorts the best first."""
    return option.miss, -option.images_per_s


def best_option(row: Row, settings: Settings) -> OperatingPoint:
    return min(options(row, settings), key=merit)


def _under_load(row: Row, settings: Settings) -> OperatingPoint:
    """The batcher forms any size up to the largest. At a given rate, the row with the most to spare wins."""
    limit, largest = settings.budgets.p99_ms, row.batches[-1]
    load = loads.deciding(row.load, limit)
    breaches = tuple(Breach(*fault) for fault in loads.faults(load, limit))
    if settings.arrivals and settings.arrivals.rate:
        return replace(_at_one_size(row, largest), breaches=breaches, load=load)
    rates = load.rate, min((each.rate for each in row.load if each.rate > load.rate), default=load.rate)
    return OperatingPoint(row, largest.batch, "under load", load.rate, largest, (), breaches, load, rates)


def _at_one_size(row: Row, times: BatchTimes) -> OperatingPoint:
    return OperatingPoint(row, times.batch, f"at batch {times.batch}", times.images_per_s, times)


def _latency(option: OperatingPoint, limit: float) -> Iterator[Breach]:
    if (tail := option.tail_ms) > limit:
        text = f"Its {option.tail} {option.where} is {number(tail)} ms, over the p99 budget of {limit:g} ms."
        yield Breach("p99", tail / limit, text)


def _resources(row: Row, settings: Settings) -> Iterator[Breach]:
    seconds, megabytes = settings.budgets.cold_start_s, settings.budgets.memory_mb
    if seconds and row.cold and (took := row.cold.ready_s) > seconds:
        text = f"Its cold start takes {number(took)} s, over the budget of {seconds:g} s."
        yield Breach("cold-start", took / seconds, text)
    if megabytes and row.device == "cuda":
        if row.gpu_memory is None:
            yield Breach("max-memory", 2, "Its GPU memory could not be measured, as NVML did not answer.")
        elif (peak := row.gpu_memory.peak_mb) > megabytes:
            text = f"It needs {peak:,} MB of GPU memory, over the budget of {megabytes:,.0f} MB."
            yield Breach("max-memory", peak / megabytes, text)


def _too_low(row: Row, settings: Settings) -> Iterator[Breach]:
    """A mAP on the images of only one input size says nothing of the whole."""
    if (least := settings.budgets.min_map) and (accuracy := row.known_accuracy) and not row.only_size:
        if accuracy.map is None:
            yield Breach("min-map", 2, "It has no mAP to hold against --min-map, which needs --annotations.")
        elif accuracy.map < least:
            text = f"It scores {accuracy.map:.2f} mAP, under --min-map {least:g}."
            yield Breach("min-map", least / max(accuracy.map, LEAST_MAP / 2), text)


def inaccuracies(row: Row, settings: Settings) -> Iterator[Breach]:
    accuracy, floor, most = row.known_accuracy, settings.floors[row.precision], settings.max_map_drop
    if accuracy and (score := accuracy.map) is not None and score < LEAST_MAP:
        yield Breach("min-map", 2, f"It scores only {score:.2f} mAP.")
    if accuracy and (matched := accuracy.matched) is not None and matched < floor:
        digits = 1 if floor - matched > 0.001 else 2
        text = f"It matches {matched:.{digits}%} of the reference, under the floor of {100 * floor:g}%."
        yield Breach("min-matched", 1 + (floor - matched) / max(1 - floor, 1e-3), text)
    if accuracy and (drop := accuracy.map_drop) is not None and drop > most:
        text = f"It loses {drop:.2f} mAP, more than --max-map-drop {most:g}."
        yield Breach("max-map-drop", 1 + (drop - most) / max(most, 1e-2), text)
