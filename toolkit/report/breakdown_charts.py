"""Precision and recall against the threshold, and the GPU's time by module."""

from matplotlib.figure import Figure

from toolkit.records.schema import GpuTime, Report
from toolkit.records.scores import Thresholds
from toolkit.report.breakdown import describe_gpu_time, gpu_time_of, thresholds_of
from toolkit.report.document import NARROW, Chart
from toolkit.report.plotting import BLUE, GREEN, GREY, GRID, INK, ORANGE, chart, framed


def of_report(report: Report) -> list[Chart]:
    charts = []
    if thresholds := thresholds_of(report):
        note = (
            "Over all classes, at an IoU of 0.5. A higher threshold gives fewer false boxes, and misses more."
        )
        charts.append(chart("Precision and recall against the threshold", note, _thresholds, thresholds))
    if spent := gpu_time_of(report):
        charts.append(chart("Where the GPU's time goes", describe_gpu_time(spent, report), _gpu_time, spent))
    return charts


def _thresholds(thresholds: Thresholds, width: int) -> Figure:
    figure, axes = framed(width, 190, 40, 24, 52)
    along = [each.threshold for each in thresholds.curve]
    for name, label, colour in (
        ("precision", "precision", BLUE),
        ("recall", "recall", ORANGE),
        ("f1", "F1", INK),
    ):
        axes.plot(along, [getattr(each, name) for each in thresholds.curve], color=colour, label=label)
    best = thresholds.best_f1
    axes.axvline(best.threshold, color=INK, linewidth=0.8, linestyle="--")
    side = "left" if best.threshold < 0.2 else "right" if best.threshold > 0.8 else "center"
    axes.text(
        best.threshold, 104, f"best F1 at {best.threshold:g}", ha=side, va="bottom", weight="bold", size=8
    )
    for name, point, height in ("90%", thresholds.precision_90, 76), ("95%", thresholds.precision_95, 83):
        if point:
            place, side = (point.threshold, point.precision), "right" if point.threshold > 0.7 else "left"
            axes.plot(*place, "o", color=BLUE, markersize=4)
            text = f"{name} from {point.threshold:g}"
            backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
            axes.text(point.threshold, height, text, size=8, color=BLUE, ha=side, bbox=backing)
    axes.set(xlim=(0, 1), ylim=(0, 102), xlabel="threshold", ylabel="%")
    axes.grid(color=GRID, linewidth=0.6)
    figure.legend(loc="lower center", ncols=3, borderpad=0, fontsize=8)
    return figure


def _gpu_time(spent: GpuTime, width: int) -> Figure:
    parts, room = [*spent.modules, *spent.steps], 26 if width == NARROW else 56
    names = [each.name for each in spent.modules] + [f"wtk: {each.name}" for each in spent.steps]
    names = [name if len(name) <= room else f"\u2026{name[-room:]}" for name in names]
    figure, axes = framed(width, 14 * len(parts), 12 + 4.7 * max(map(len, names)), 4, 34)
    colours = [GREEN] * len(spent.modules) + [GREY] * len(spent.steps)
    bars = axes.barh(range(len(parts)), [each.ms for each in parts], 0.72, color=colours)
    axes.bar_label(bars, [f"{each.share:.1%}" for each in parts], padding=3, size=8)
    axes.set_yticks(range(len(parts)), names, fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(parts) - 0.5, -0.5), xlim=(0, max(each.ms for each in parts) * 1.3), xlabel="ms")
    return figure
