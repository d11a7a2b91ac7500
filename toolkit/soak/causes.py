"""What changed on the machine as throughput fell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.records.formatting import clock, number
from toolkit.soak.changepoints import Fall
from toolkit.soak.schema import Sample, series, typical

_LOOK_BACK = 30  # samples
_THROTTLES = {
    "heat": ("the GPU slowed itself for heat", "Improve the cooling: airflow, fans, dust, room temperature."),
    "power": ("the GPU met its power limit", "Raise the power limit if you may, or plan on the lower rate."),
    "hardware": ("the GPU's hardware brake came on", "Check the power supply, its cables and the cooling."),
    "settings": ("the GPU's clocks were set lower", "Find what sets the clocks, such as nvidia-smi -lgc."),
}


@dataclass(frozen=True)
class Cause:
    name: str
    what: str
    evidence: str
    remedy: str


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    at: str

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def lost(self) -> float:
        """The share by which it fell."""
        return -self.rise / self.before if self.rise < 0 else 0

    def words(self, unit: str = "", digits: int = 0) -> str:
        return f"from {self.before:,.{digits}f} to {self.after:,.{digits}f}{unit} at {self.at}"


class Around:
    """The readings before a fall and at its bottom."""

    def __init__(self, samples: Sequence[Sample], fall: Fall, recovered_at: int = 0) -> None:
        self.samples, self.fall = samples, fall
        stop = max(fall.start, 2)
        self._before = slice(min(max(recovered_at, stop - _LOOK_BACK), stop - 2), stop)

    def change(self, reading: str | np.ndarray) -> Change:
        values = series(self.samples, reading) if isinstance(reading, str) else reading
        before, after = typical(values[self._before]), typical(values[self.fall.bottom])
        # The place after which the most samples are nearer to the later value than to the earlier.
        span = values[self._before.start : self.fall.bottom.stop]
        nearer = np.where(np.abs(span - after) < np.abs(span - before), 1, -1)
        place = self._before.start + int(np.cumsum(nearer[::-1])[::-1].argmax())
        return Change(before, after, clock(self.samples[place].at_s))


def explain(around: Around, cores: int) -> list[Cause]:
    """The root cause comes first: another process also brings heat, power and CPU load."""
    return [*_neighbours(around), *_clocks(around), *_host(around, cores)]


def _neighbours(around: Around) -> Iterator[Cause]:
    count, busy = around.change("other_processes"), around.change("gpu_busy")
    own = series(around.samples, "gpu_memory_mb")
    theirs = around.change(series(around.samples, "gpu_used_mb") - np.nan_to_num(own))
    remedy = "Give the detector the GPU to itself, or a MIG slice. nvidia-smi names the other process."
    if count.rise > 0:
        evidence = f"Other processes on the GPU went {count.words()}"
        evidence += f", and took {theirs.rise:,.0f} MB." if theirs.rise > 0 else "."
        yield Cause("gpu-process", "another process started on the GPU", evidence, remedy)
    elif theirs.rise >= 200:
        what = "other work took GPU memory" if np.isnan(own).all() else "another process took GPU memory"
        yield Cause("gpu-process", what, f"GPU memory in other use went {theirs.words(' MB')}.", remedy)
    elif count.after > 0 and busy.rise >= 5 and around.change("clock_mhz").lost < 0.05:
        evidence = f"With another process on it, the GPU's busy time rose {busy.words('%')}."
        yield Cause("gpu-process", "the GPU got busier with other work", evidence, remedy)


def _clocks(around: Around) -> Iterator[Cause]:
    fall = around.fall
    speeds = {"clock": around.change("clock_mhz"), "memory clock": around.change("memory_clock_mhz")}
    which, speed = max(speeds.items(), key=lambda item: item[1].lost)
    reasons = {
        name: around.change(np.array([float(name in sample.throttled) for sample in around.samples]))
        for name in _THROTTLES
    }
    active = [name for name, change in reasons.items() if change.after]
    # Clocks that slip by 2% do not explain losing half. The brake cuts the clock without showing in it.
    if not (speed.lost >= max(0.01, (1 - fall.lowest / fall.before) / 4) or reasons["hardware"].rise > 0):
        return
    evidence = [f"The GPU's {which} fell {speed.words(' MHz')}."] * (speed.lost > 0.01)
    evidence += [f"NVML gave {name} as the reason from {reasons[name].at}." for name in active]
    if (limit := around.change("power_limit_w")).rise < 0:
        evidence.append(f"The power limit was lowered {limit.words(' W')}.")
    if (heat := around.change("temperature_c")).rise >= 3:
        evidence.append(f"The GPU warmed from {heat.before:.0f} to {heat.after:.0f} \u00b0C.")
    unnamed = ("the GPU's clock fell", "NVML gave no reason. Check the power plan, and nvidia-smi -q.")
    what, remedy = _THROTTLES[active[0]] if active else unnamed
    yield Cause(active[0] if active else "clock", what, " ".join(evidence), remedy)


def _host(around: Around, cores: int) -> Iterator[Cause]:
    others, own = around.change("other_cores"), around.change("own_cores")
    # On a machine with cores to spare, other work costs this process little.
    if others.rise >= 0.3 and (
        np.nansum([others.after, own.after]) >= cores / 2 or own.after < 0.9 * own.before
    ):
        evidence = f"Other work on the host went {others.words(f' of {cores} cores', 1)}."
        remedy = "Keep cores for the detector, with taskset or a container's CPU request."
        yield Cause("cpu-load", "other work took the CPU", evidence, remedy)
    free = around.change("host_free_mb")
    if free.after < 500 and free.after < free.before / 2:
        evidence = f"Free host memory fell {free.words(' MB')}."
        yield Cause("host-memory", "the host ran short of memory", evidence, "Free memory, or add some.")


def locate(around: Around) -> str | None:
    """Whether the time went on the GPU or on the host."""
    device = around.change("device_ms")
    if not device.before > 0:
        return None
    figures = f"{number(device.before)} ms before and {number(device.after)} ms after"
    if device.rise / device.before >= (around.fall.before / around.fall.lowest - 1) / 4:
        return f"The GPU's own time for the largest batch rose: {figures}."
    return f"The time was lost outside the GPU's own work, which for the largest batch took {figures}."
