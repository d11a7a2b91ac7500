"""The records in soak.json."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from toolkit.records.schema import RowStudy
from toolkit.system.record import Record


class Sample(Record):
    """Whole rounds of the batch sizes, and the machine's state as they ended. None: it cannot be read."""

    at_s: NonNegativeFloat
    seconds: PositiveFloat
    images: PositiveInt
    slowest_ms: PositiveFloat
    device_ms: float | None = None  # the GPU's own time for the largest size
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    gpu_busy: float | None = None  # percent of the time, whoever's the work
    throttled: tuple[str, ...] = ()
    gpu_memory_mb: float | None = None  # this process's
    gpu_used_mb: float | None = None  # everyone's
    other_processes: float | None = None  # on the GPU
    host_memory_mb: float | None = None  # this process's resident set
    host_free_mb: float | None = None
    own_cores: float | None = None
    other_cores: float | None = None  # taken by other processes, or by other guests of a hypervisor

    @property
    def images_per_s(self) -> float:
        return self.images / self.seconds


def series(samples: Sequence[Sample], name: str) -> np.ndarray:
    """NaN where there is no reading."""
    return np.array([getattr(sample, name) for sample in samples], dtype=float)


def typical(values: np.ndarray) -> float:
    """The median; NaN, which fails every comparison, if nothing was read."""
    read = values[~np.isnan(values)]
    return float(np.median(read)) if len(read) else np.nan


class Idle(Record):
    """Calls at the smallest size, each after a pause. A gap of 0 is the warm figure."""

    gap_s: NonNegativeFloat
    calls_ms: tuple[PositiveFloat, ...]
    clock_mhz: float | None = None  # as a gap ended


class Drop(Record):
    kind: Literal["step", "drift"]
    began_s: float
    ended_s: float | None  # None: it lasted
    held: float  # images/s before any drop
    before: float  # just before this one
    lowest: float
    share: float  # of `held` that was lost
    causes: tuple[str, ...] = ()  # what changed then; none if nothing measured explains it


class Soak(RowStudy):
    kind: Literal["soak"] = "soak"
    batches: tuple[PositiveInt, ...]
    duration_s: float  # as asked for
    max_drop: float
    idle: tuple[Idle, ...] = ()
    samples: tuple[Sample, ...] = ()
    drops: tuple[Drop, ...] = ()

    @property
    def ran_s(self) -> float:
        return self.samples[-1].at_s + self.samples[-1].seconds if self.samples else 0
