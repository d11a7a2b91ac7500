"""A soak's timeline: throughput on top, and each reading under it."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from toolkit.records.formatting import clock
from toolkit.report.document import NARROW
from toolkit.report.plotting import INK, MUTED, RED
from toolkit.soak.findings import MOST_SHOWN
from toolkit.soak.schema import Soak, series

_PANELS = {
    "images_per_s": "images/s",
    "slowest_ms": "slowest call, ms",
    "other_processes": "other processes on the GPU",
    "clock_mhz": "GPU clock, MHz",
    "temperature_c": "temperature, \u00b0C",
    "power_w": "power, W",
    "gpu_memory_mb": "GPU memory, MB",
    "gpu_used_mb": "GPU memory of all processes, MB",
    "host_memory_mb": "host memory, MB",
    "other_cores": "other work on the CPU, cores",
}
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 604800)


def timeline(soak: Soak, width: int) -> Figure:
    readings = {name: each for name in _PANELS if not np.isnan(each := series(soak.samples, name)).all()}
    edges = np.append(series(soak.samples, "at_s"), soak.ran_s)
    heights, gap, left = [150] + [36] * (len(readings) - 1), 20, 42
    top = sum(heights) + gap * len(heights) + 22
    whole = top + 6
    figure = Figure(figsize=(width / 72, whole / 72))
    step = next((s for s in _STEPS_S if soak.ran_s / s <= (4 if width == NARROW else 10)), soak.ran_s)
    for index, ((name, values), height) in enumerate(zip(readings.items(), heights, strict=True)):
        top -= gap + height + 12 * (index == 1)
        axes = figure.add_axes((left / width, (top + 12) / whole, 1 - (left + 14) / width, height / whole))
        axes.stairs(values, edges, baseline=None, color="#0072b2" if index else INK, linewidth=1.1)
        axes.set(xlim=(0, soak.ran_s), ylim=(0, max(1, np.nanmax(values)) * 1.15))
        axes.set_title(_PANELS[name] + _throttles(soak) * (name == "clock_mhz"), loc="left", size=8.5, pad=3)
        axes.xaxis.set_major_locator(MultipleLocator(step))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: clock(value)))
        axes.yaxis.set_major_locator(MaxNLocator(2 if index else 5, integer=True))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.tick_params(labelsize=8, length=2, labelbottom=index in (0, len(heights) - 1))
        axes.grid(color="#e6eaf0", linewidth=0.6)
        _mark_drops(axes, soak, labelled=not index)
    return figure


def _throttles(soak: Soak) -> str:
    reasons = dict.fromkeys(reason for sample in soak.samples for reason in sample.throttled)
    return f" (limited at times by {', '.join(reasons)})" if reasons else ""


def _mark_drops(axes: Axes, soak: Soak, labelled: bool) -> None:
    for drop in soak.drops:
        axes.axvspan(drop.began_s, drop.ended_s or soak.ran_s, color=RED, alpha=0.07, linewidth=0)
    if labelled and soak.drops:
        axes.axhline(soak.drops[0].held * (1 - soak.max_drop), color=MUTED, linestyle="--", linewidth=0.8)
    for drop in sorted(soak.drops, key=lambda each: -each.share)[:MOST_SHOWN]:
        axes.axvline(drop.began_s, color=RED, linewidth=0.8)
        if labelled:
            text, late = f"{clock(drop.began_s)}\n-{drop.share:.0%}", drop.began_s > 0.88 * soak.ran_s
            where = (drop.began_s, 0), (-3 if late else 3, 4)
            axes.annotate(
                text, *where, textcoords="offset points", ha="right" if late else "left", color=RED, size=8
            )
