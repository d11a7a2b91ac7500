"""The charts of a comparison."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from toolkit.analysis.budgets import tail_ms
from toolkit.analysis.loads import holds
from toolkit.analysis.stalls import worst_sizes
from toolkit.package.precisions import TRAITS
from toolkit.records import formatting
from toolkit.records.schema import Load, Report, Row
from toolkit.report.document import NARROW, Chart
from toolkit.report.plotting import BLUE, GREEN, GREY, GRID, INK, MUTED, ORANGE, RED, chart, framed

_BACKENDS = {"torch": ORANGE, "ort": BLUE, "trt": GREEN}
_PHASES = (GREY, "#e69f00", BLUE, GREEN, RED)
_HEAT = LinearSegmentedColormap.from_list(
    "heat",
    [(0, "#e9f1f5"), (0.07, "#e9f1f5"), (0.15, "#fde3a1"), (0.45, "#f0802c"), (0.75, RED), (1, "#4d0a1c")],
)
_LABELS = 82  # the room for rows' names


def _name_rows(axes: Axes, report: Report) -> None:
    axes.set_yticks(
        range(len(report.measured)),
        [_fitted(formatting.marked(row)) for row in report.measured],
        fontsize=8.5,
    )
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(report.measured) - 0.5, -0.5)
    for row, label in zip(report.measured, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if _is_chosen(row, report) else "normal")


def _fitted(name: str) -> str:
    return name if len(name) <= 18 else f"{name[:16]}\u2026"


def _is_chosen(row: Row, report: Report) -> bool:
    return row.key in (report.recommended, report.verdict.nearest_miss)


def _short(ms: float) -> str:
    return (
        f"{ms / 1000:.1f}s"
        if 1000 <= ms < 9950
        else f"{ms / 1000:.0f}s"
        if ms >= 1000
        else f"{ms:.{int(ms < 9.95)}f}"
    )


def _first_calls(report: Report, width: int) -> Figure:
    rows, sizes = report.measured, report.settings.batches
    worst = [{times.batch: times for times, _ in worst_sizes(row)} for row in rows]
    calls = min(len(times.first_calls_ms) for each in worst for times in each.values())
    figure, axes = framed(width, 19 * len(rows), _LABELS, 38, 42)
    ms, warm_ms = np.full((2, len(rows), len(sizes), calls), np.nan)  # a partial row leaves gaps
    for at, each in enumerate(worst):
        for batch, times in each.items():
            ms[at, sizes.index(batch)], warm_ms[at, sizes.index(batch)] = (
                times.first_calls_ms[:calls],
                times.p50_ms,
            )
    ratios = (ms / warm_ms).reshape(len(rows), -1)
    edges = np.arange(ratios.shape[1] + 1) - 0.5, np.arange(len(rows) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, ratios.clip(1, 1000), cmap=_HEAT, norm=LogNorm(1, 1000))
    cell = (width - _LABELS) / ratios.shape[1]
    axes.hlines(edges[1], edges[0][0], edges[0][-1], color="white", linewidth=1.5)
    axes.vlines(edges[0][::calls], edges[1][0], edges[1][-1], color="white", linewidth=min(3, cell / 3))
    if cell >= 22:
        for (row, column), value in np.ndenumerate(ms.reshape(len(rows), -1)):
            if np.isnan(ratio := ratios[row, column]):
                continue
            colour = "white" if ratio > 40 else INK if ratio > 2 else MUTED
            axes.text(
                column, row, _short(value), ha="center", va="center_baseline", fontsize=7.5, color=colour
            )
        axes.set_xticks(
            range(ratios.shape[1]), [str(call + 1) for call in range(calls)] * len(sizes), fontsize=7
        )
    else:
        axes.set_xticks([])
    axes.tick_params(axis="x", length=0, pad=1, labeltop=True, labelbottom=False, labelcolor=MUTED)
    over: dict[str, Any] = {"textcoords": "offset points", "va": "bottom"}
    for index in range(0, len(sizes), int(np.ceil(18 / (cell * calls)))):
        place = (index * calls + (calls - 1) / 2, -0.5)
        axes.annotate(
            str(sizes[index]), place, (0, 12 if cell >= 22 else 2), ha="center", weight="bold", **over
        )
    axes.annotate("batch size", (-0.5, -0.5), (-4, 12 if cell >= 22 else 2), ha="right", color=MUTED, **over)
    if cell >= 22:
        axes.annotate("call", (-0.5, -0.5), (-4, 1), ha="right", color=MUTED, fontsize=7, **over)
    axes.spines[:].set_visible(False)
    _name_rows(axes, report)

    height = figure.get_figheight() * 72
    scale = figure.add_axes(((_LABELS + 4) / width, 26 / height, 176 / width, 7 / height))
    bar = figure.colorbar(mesh, scale, orientation="horizontal")
    assert bar.solids
    bar.solids.set(rasterized=False, edgecolor="face")
    bar.set_ticks([1, 10, 100, 1000], labels=["1x", "10x", "100x", "1,000x"], fontsize=7.5)
    scale.minorticks_off()
    scale.spines[:].set_visible(False)
    scale.set_xlabel("the warm median of that size", fontsize=7.5, labelpad=1)
    return figure


def _cold_start(report: Report, width: int) -> Figure:
    rows, limit = report.measured, report.settings.budgets.cold_start_s
    figure, axes = framed(width, 19 * len(rows), _LABELS, 44 if width == NARROW else 32, 34)
    split = [formatting.phases(row.cold) for row in rows if row.cold]
    ends = np.zeros(len(split))
    for phase, colour in zip(split[0], _PHASES, strict=True):
        seconds = [each[phase] for each in split]
        axes.barh(range(len(split)), seconds, 0.7, ends.copy(), color=colour, label=phase)
        ends += seconds
    for index, total in enumerate(ends):
        axes.annotate(
            formatting.number(total), (total, index), (3, 0), textcoords="offset points", va="center", size=8
        )
    axes.set_xlim(0, max(ends.max(), min(limit or 0, 3 * ends.max())) * 1.16)
    if limit:
        draw_budget(axes, limit, f"budget {limit:g} s")
    axes.set_xlabel("seconds to the first result")
    _name_rows(axes, report)
    figure.legend(
        loc="upper center", ncols=3 if width == NARROW else 5, handlelength=1, borderpad=0, fontsize=8
    )
    return figure


def draw_budget(axes: Axes, limit: float, text: str) -> None:
    low, high = axes.get_xlim()
    if limit < high:
        axes.axvline(limit, color=RED, linestyle="--", linewidth=1)
        axes.axvspan(limit, high, color=RED, alpha=0.05, linewidth=0, zorder=0)
    along = axes.transAxes.inverted().transform(axes.transData.transform((min(limit, high), 1)))[0]
    side = "left" if along < 0.2 else "right" if along > 0.8 else "center"
    axes.text(
        along,
        1.005,
        text if limit < high else f"{text} \u2192",
        transform=axes.transAxes,
        color=RED,
        ha=side,
        va="bottom",
        size=8,
    )
    axes.set_xlim(low, high)


def _tradeoff(report: Report, width: int) -> Figure:
    rows, limit, narrow = report.measured, report.settings.budgets.p99_ms, width == NARROW
    on_traffic = report.settings.traffic is not None
    columns = 2 if narrow else 6
    figure, axes = framed(width, 220 if narrow else 300, 50, 16, 44 + 13 * -(-len(rows) // columns))
    for row in rows:
        # With traffic, the replay is what the budget is held against.
        timings = [row.replay] if on_traffic and row.replay else row.batches
        x, y = [tail_ms(timing) for timing in timings], [timing.images_per_s for timing in timings]
        colour, tuned = INK if row.engine else _BACKENDS[row.backend], row.mode == "tuned"
        axes.plot(
            x,
            y,
            TRAITS[row.precision].marker + ("-" if tuned else ":"),
            color=colour,
            markerfacecolor=colour if tuned else "white",
            markersize=6 if on_traffic else 4,
            linewidth=1.3 if tuned else 0.8,
            label=row.name,
        )
        if _is_chosen(row, report) and report.verdict.batch:
            at = 0 if on_traffic else report.settings.batches.index(report.verdict.batch)
            axes.plot(x[at], y[at], "o", markersize=13, markerfacecolor="none", color=INK)
            text = "best" if on_traffic else f"batch {report.verdict.batch}"
            axes.annotate(
                text, (x[at], y[at]), (0, 10), textcoords="offset points", ha="center", weight="bold", size=8
            )
    axes.set(xscale="log", yscale="log", xlabel="p99 of a call, ms", ylabel="images/s")
    (low, high), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    low, high = low / 1.15, high * 1.15
    if limit:
        low, high = min(low, limit / 1.3), max(high, min(limit * 1.3, high * 5))
    axes.set(xlim=(low, high), ylim=(bottom / 1.1, top * (top / bottom) ** 0.08 * 1.1))
    for axis, span in ((axes.xaxis, high / low), (axes.yaxis, top / bottom)):
        steps = (1,) if span > 200 else (1, 2, 5) if span > 4 else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.minorticks_off()
    axes.grid(color=GRID, linewidth=0.6)
    if limit:
        draw_budget(axes, limit, f"budget {limit:g} ms")
    figure.legend(
        loc="lower center", ncols=columns, borderpad=0, fontsize=8, columnspacing=1.2, labelspacing=0.4
    )
    return figure


def _amount(load: Load) -> float:
    return load.cameras.count if load.cameras else load.rate


def _under_load(report: Report, width: int) -> Figure:
    rows, limit = [row for row in report.measured if row.load], report.settings.budgets.p99_ms
    columns = 2 if width == NARROW else 6
    figure, axes = framed(width, 220 if width == NARROW else 300, 50, 16, 44 + 13 * -(-len(rows) // columns))
    for row in rows:
        rates, colour = list(map(_amount, row.load)), _BACKENDS[row.backend]
        marker = TRAITS[row.precision].marker
        axes.plot(rates, [load.p99_ms for load in row.load], f"{marker}-", color=colour, ms=5, label=row.name)
        axes.plot(rates, [load.p50_ms for load in row.load], ":", color=colour, linewidth=1)
        for load in (load for load in row.load if not holds(load, limit)):
            axes.plot(_amount(load), load.p99_ms, marker, color=colour, markerfacecolor="white", ms=5)
    if limit:
        axes.axhline(limit, color=RED, linewidth=1, linestyle="--")
        axes.text(0.01, limit * 1.05, f"budget {limit:g} ms", transform=axes.get_yaxis_transform(), color=RED)
    axes.set(
        yscale="log",
        xlabel="cameras" if rows[0].load[0].cameras else "requests/s",
        ylabel="latency, ms",
        xlim=(0, None),
    )
    axes.locator_params("x", integer=bool(rows[0].load[0].cameras))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.minorticks_off()
    axes.grid(color=GRID, linewidth=0.6)
    figure.legend(loc="lower center", ncols=columns, borderpad=0, fontsize=8)
    return figure


def of_report(report: Report) -> list[Chart]:
    first = "The first three calls at each size, in ms or s. A coloured cell is a stall. Plain means that a "
    first += "backend is called as its tutorial does; tuned is what toolkit.load runs."
    first += " Each batch size shows its worst input size." * bool(report.model.further_sizes)
    first += formatting.partial_note(report)
    start = "A restart, by phase. Warm-up runs every batch size once before the first request."
    start += formatting.partial_note(report)
    points = "configuration, on the replayed traffic" if report.settings.traffic else "batch size, warm"
    tradeoff = f"A point for each {points}. Up and left is better. With under 100 samples, the slowest call "
    loaded = "Solid lines are the p99, and dotted ones the median. A hollow point did not hold."
    amount = "cameras" if report.settings.arrivals and report.settings.arrivals.clip else "rate"
    has_rates = any(len(row.load) > 1 for row in report.measured)
    return [
        *[chart(f"Latency against {amount}", loaded, _under_load, report)] * has_rates,
        chart("First calls at each new batch size", first, _first_calls, report),
        chart("Cold start", start, _cold_start, report),
        chart("Latency against throughput", f"{tradeoff}is used for the p99.", _tradeoff, report),
    ]
