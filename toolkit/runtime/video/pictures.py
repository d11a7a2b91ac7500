"""From a decoded frame to what a player shows: its colours, its shape and its time."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from toolkit.runtime.video.opening import import_av, shown_width

T = TypeVar("T")

# EXIF's, by the signs of the display matrix's top left four.
_ORIENTATIONS = {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5}
_ORIENTATIONS |= {(0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8}
_HDR = 16, 18  # FFmpeg's numbers for PQ and HLG
# This intent gives what an SDR camera would have, with highlights clipped. The perceptual one darkens it all.
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"


def orientation(frame: Any) -> int:
    if (stated := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    corner = np.frombuffer(bytes(stated), np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS.get(tuple(np.sign(corner).tolist()), 1)


def is_hdr(frame: Any) -> bool:
    return frame.color_trc in _HDR


class Colours:
    """To RGB with square pixels."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._graph: Any = None
        self._made_for: object = None

    def later(self, frame: Any) -> Callable[[], np.ndarray]:
        """Any thread may call the result, and a frame that is dropped first costs nothing more."""
        width = shown_width(self._stream, frame.width)
        if is_hdr(frame):
            if (form := (frame.width, frame.height, frame.format.name)) != self._made_for:
                self._graph, self._made_for = _tone_mapper(frame), form
            self._graph.push(frame)
            frame = self._graph.pull()
        return functools.partial(frame.to_ndarray, width=width, format="rgb24")


def as_rgb(stream: Any, frames: Iterable[Any]) -> Generator[tuple[np.ndarray, int | None], None, None]:
    """With each one's timestamp."""
    colours = Colours(stream)
    for frame in frames:
        stamp = frame.pts
        yield colours.later(frame)(), stamp


def _tone_mapper(frame: Any) -> Any:
    graph = import_av().filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    steps = graph.add("scale", _TO_SDR), graph.add("format", "rgb24"), graph.add("buffersink")
    graph.link_nodes(source, *steps).configure()
    return graph


def timed(stream: Any, stamped: Iterable[tuple[T, int | None]]) -> Iterator[tuple[T, float]]:
    """Seconds from the first frame, which always rise. They go on where stamps start again at a join."""
    tick, step = Fraction(stream.time_base), 1 / Fraction(stream.guessed_rate or 25)
    # In whole units, which are exact and far faster than fractions.
    units = tick.denominator * step.denominator
    tick_units, step_units = int(tick * units), int(step * units)
    time, start = -step_units, None
    for picture, stamp in stamped:
        if stamp is not None and (start is None or stamp * tick_units - start <= time):
            start = stamp * tick_units - (time + step_units)
        time = time + step_units if stamp is None or start is None else stamp * tick_units - start
        yield picture, time / units
