"""Charts as inline SVG. Each is drawn wide, and narrow for a phone."""

import io
import re
import uuid
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.report.document import Chart

Subject = TypeVar("Subject")

INK, MUTED, RED = "#1c2430", "#5b6675", "#b3261e"
BLUE, GREEN, ORANGE, GREY, GRID = "#0072b2", "#00875f", "#d55e00", "#9aa5b4", "#e6eaf0"
_STYLE: Any = {
    "text.parse_math": False,  # a user's name may have dollar signs
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.edgecolor": "#c5ccd6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), MUTED),
}


def chart(title: str, note: str, draw: Callable[[Subject, int], Figure], subject: Subject) -> Chart:
    return Chart(title, note, lambda width: _as_svg(draw, subject, width))


def _as_svg(draw: Callable[[Subject, int], Figure], subject: Subject, width: int) -> Markup:
    text = io.StringIO()
    # The defaults first, since a user's matplotlibrc could ask for TeX.
    style = {**matplotlib.rcParamsDefault, **_STYLE, "backend": "svg", "svg.hashsalt": uuid.uuid4().hex}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        nothing = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        draw(subject, width).savefig(text, format="svg", metadata=nothing)
    svg = text.getvalue()
    # Charts share the page, so their ids would clash and their styles would apply to all of it.
    svg = re.sub(
        r'<style.*?</style>|(?<=<g) id="[\w.]+"| xmlns(:xlink)?="[^"]*"',
        "",
        svg[svg.index("<svg") :],
        flags=re.S,
    )
    return Markup(re.sub(r"'DejaVu Sans'[^;\"]*", "system-ui, sans-serif", svg))


def framed(width: int, height: float, left: float, top: float, bottom: float) -> tuple[Figure, Axes]:
    """Axes `height` points high, with margins around them."""
    whole = top + height + bottom
    figure = Figure(figsize=(width / 72, whole / 72))
    return figure, figure.add_axes((left / width, bottom / whole, 1 - (left + 8) / width, height / whole))
