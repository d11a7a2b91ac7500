"""Accuracy against latency, with the frontier and the budgets."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from toolkit.records.candidates import Candidate, Contest
from toolkit.records.schema import Budgets
from toolkit.report.charts import draw_budget
from toolkit.report.document import NARROW, Chart
from toolkit.report.plotting import BLUE, GREEN, GREY, GRID, INK, RED, chart, framed

# Where a name may lie from its point, in points. The first that is free is taken.
_PLACES = [(side, up) for up in (7, -14, 18, -25) for side in ("right", "left")]


def of_contest(contest: Contest, where: str) -> list[Chart]:
    note = f"Each point is a median {where}, and its bar reaches the p99."
    if not any(each.on_frontier for each in contest.candidates):
        return [chart("Latency", note, draw, contest)]
    note += " Up and left is better. The line is the frontier: nothing is both faster and as accurate."
    return [chart("Accuracy against latency", note, draw, contest)]


def draw(contest: Contest, width: int) -> Figure:
    is_ranked = any(each.on_frontier for each in contest.candidates)
    timed = [each for each in contest.candidates if each.p50_ms and (each.map is not None or not is_ranked)]
    timed.sort(key=lambda each: each.p50_ms or 0)
    heights = [each.map or 0 if is_ranked else -at for at, each in enumerate(timed)]
    budgets = next(each.report.settings.budgets for each in timed if each.report)
    figure, axes = framed(
        width, (230 if width == NARROW else 290) if is_ranked else 34 * len(timed), 42, 16, 58
    )
    front = [(each.p50_ms, each.map) for each in timed if each.on_frontier]
    if front:
        axes.step(*zip(*front, strict=True), where="post", color=GREY, linewidth=1.2, zorder=1)
    for each, height in zip(timed, heights, strict=True):
        colour = GREEN if each.name == contest.chosen else BLUE if each.is_eligible else GREY
        span = [each.p50_ms or 1, each.p99_ms or 1]
        axes.plot(span, [height] * 2, "-|", color=colour, markevery=[1], linewidth=1.3)
        axes.plot(span[0], height, "o", color=colour, markersize=10 if colour == GREEN else 6)
    _scale(axes, timed, heights, budgets, is_ranked)
    _name_points(axes, contest, timed, heights)
    keys = {"chosen": GREEN, "eligible": BLUE, "ruled out": GREY}
    handles = [
        Line2D([], [], marker="o", linestyle="", color=colour, label=name) for name, colour in keys.items()
    ]
    figure.legend(handles=handles, loc="lower center", ncols=3, borderpad=0, fontsize=8)
    return figure


def _scale(
    axes: Axes, timed: Sequence[Candidate], heights: Sequence[float], budgets: Budgets, is_ranked: bool
) -> None:
    low, high = (timed[0].p50_ms or 1) / 1.25, max(each.p99_ms or 1 for each in timed) * 1.25
    if limit := budgets.p99_ms:
        low, high = min(low, limit / 1.2), max(high, min(limit * 1.2, high * 5))
    levels = [*heights, *filter(None, [budgets.min_map if is_ranked else None])]
    margin = max(0.14 * (max(levels) - min(levels)), 0.8)
    axes.set(
        xscale="log",
        xlim=(low, high),
        ylim=(min(levels) - margin, max(levels) + margin),
        xlabel="latency, ms",
    )
    steps = (1,) if high / low > 200 else (1, 2, 5) if high / low > 12 else (1, 1.5, 2, 3, 4, 5, 7)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.minorticks_off()
    axes.grid(color=GRID, linewidth=0.6)
    if is_ranked:
        axes.set_ylabel("mAP")
    else:
        axes.set_yticks([])
    if limit:
        draw_budget(axes, limit, f"p99 budget {limit:g} ms")
    if is_ranked and (least := budgets.min_map):
        axes.axhline(least, color=RED, linestyle="--", linewidth=1)
        axes.axhspan(min(levels) - margin, least, color=RED, alpha=0.05, linewidth=0, zorder=0)
        place = axes.get_yaxis_transform()
        axes.text(0.01, least, f"at least {least:g} mAP", transform=place, color=RED, size=8, va="bottom")


def _name_points(axes: Axes, contest: Contest, timed: Sequence[Candidate], heights: Sequence[float]) -> None:
    scale, taken = axes.figure.dpi / 72, list[Bbox]()
    for each, height in zip(timed, heights, strict=True):
        point = each.p50_ms or 1, height
        (x, y), length = axes.transData.transform(point) / scale, 4.9 * len(each.name)
        boxes = {
            (side, up): Bbox.from_bounds(x - length * (side == "right"), y + up, length, 9)
            for side, up in _PLACES
        }
        inside = [
            place
            for place, box in boxes.items()
            if axes.bbox.x0 <= box.x0 * scale and box.x1 * scale <= axes.bbox.x1
        ]
        side, up = next((place for place in inside if not boxes[place].count_overlaps(taken)), ("center", 7))
        taken += [boxes[side, up]] if side != "center" else []
        weight = "bold" if each.name == contest.chosen else "normal"
        axes.annotate(
            each.name, point, (0, up), textcoords="offset points", ha=side, size=8.5, color=INK, weight=weight
        )
