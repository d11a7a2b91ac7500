"""A sweep's heat map."""

from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from toolkit.pipeline.findings import bound_by
from toolkit.pipeline.schema import Sweep
from toolkit.records.formatting import number
from toolkit.report.plotting import INK, framed

_SHADES = LinearSegmentedColormap.from_list("rate", ["#f4f6f9", "#9fd6c0", "#00623f"])


def heat_map(sweep: Sweep, width: int) -> Figure:
    lanes = [(workers, decode) for decode in sweep.decoders for workers in sweep.workers]
    has_both = len(sweep.decoders) > 1
    figure, axes = framed(width, 42 * len(lanes), left := 62 if has_both else 34, 34, 6)
    cells = [[sweep.cell(workers, batch, decode) for batch in sweep.batches] for workers, decode in lanes]
    rates = np.array([[cell.rate if cell else np.nan for cell in row] for row in cells])
    best, room = np.nanmax(rates), (width - left - 8) / len(sweep.batches)
    axes.pcolormesh(rates, cmap=_SHADES, vmin=0, vmax=best, edgecolors="white", linewidth=1.5)
    for row, column in np.argwhere(~np.isnan(rates)).tolist():
        cell = cells[row][column]
        assert cell
        bound = bound_by(cell).removeprefix("the ")
        style: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "color": "white" if cell.rate > 0.72 * best else INK,
        }
        if room >= 24:
            axes.text(column + 0.5, row + 0.38, number(cell.rate), size=min(11, room / 4), **style)
        label = bound if room >= 38 else bound[0].upper()
        axes.text(column + 0.5, row + 0.72, label, size=min(8, room / 5.4) if room >= 38 else 7, **style)
        if cell is sweep.chosen:
            outline = Rectangle((column, row), 1, 1, fill=False, color="#e69f00", linewidth=3, clip_on=False)
            axes.add_patch(outline)
    axes.set_xticks(np.arange(len(sweep.batches)) + 0.5, map(str, sweep.batches))
    names = [f"{decode.upper()} " * has_both + str(workers) for workers, decode in lanes]
    axes.set_yticks(np.arange(len(lanes)) + 0.5, names)
    axes.set(xlabel="batch size", ylabel="decoder, workers" if has_both else "workers", ylim=(len(lanes), 0))
    axes.xaxis.set_label_position("top")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure
