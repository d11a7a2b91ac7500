"""Streaming a video through a detector, into results and a copy with the boxes drawn in."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from toolkit.detect import results
from toolkit.detect.drawn_video import USUAL_RATE, drawing_on, plan_drawn
from toolkit.detect.output import ResultWriter
from toolkit.detect.pictures import Failures
from toolkit.detect.run import DetectSettings, RunSummary
from toolkit.detect.shrinking import ShrinkWatch
from toolkit.errors import BadInput, Unavailable
from toolkit.runtime.detections import Detections
from toolkit.runtime.detector import Detector
from toolkit.runtime.frame import Frame
from toolkit.runtime.video import opening
from toolkit.runtime.video.reading import frames
from toolkit.system.interrupts import until_interrupted
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)

NUMBERING = results.Numbering(
    range(1, 1 << 62), None, "frame counts from 0, and image_id from 1; category_id is the model's label."
)


@dataclass(frozen=True)
class Recording:
    source: str
    frames: int  # 0 where the container does not say
    rate: Fraction
    drawn: Path | None

    @property
    def identity(self) -> dict[str, object]:
        """What a resumed run must have in common with this one."""
        with suppress(OSError):
            return {"video": f"{file_name(self.source)} {Path(self.source).stat().st_size}"}
        return {"video": file_name(self.source)}


def file_name(source: str) -> str:
    """A URL goes by its host, unless it is plainly that of a video file."""
    if not opening.is_url(source):
        return Path(source).name
    return opening.recording_in(source) or opening.name_of(source).partition("://")[2]


def is_recording(source: str) -> bool:
    """By its name alone."""
    if opening.is_url(source):
        return opening.recording_in(source) is not None
    return Path(source).suffix.lower() in opening.SUFFIXES and not Path(source).is_dir()


def plan_clip(source: str, annotations: Path | None, pictures: Path | None) -> Recording:
    """Everything that can be refused before the model is loaded."""
    if annotations:
        raise BadInput("--annotations gives ids to images, and this is a video. Drop it.")
    drawn = plan_drawn(file_name(source), source, pictures) if pictures else None
    if opening.is_live(source):
        opening.import_av()
        return Recording(source, 0, USUAL_RATE, drawn)
    with opening.open_video(source) as stream:
        return Recording(source, stream.frames, stream.guessed_rate or USUAL_RATE, drawn)


def detect_clip(
    detector: Detector,
    clip: Recording,
    output: ResultWriter,
    settings: DetectSettings,
    shrunk: ShrinkWatch,
    progress: Progress,
) -> RunSummary:
    started, first, is_broken, failures = time.monotonic(), output.done.images, False, Failures()
    name, waiting = file_name(clip.source), deque[Frame]()
    source = frames(clip.source, decode=settings.decode)

    def wanted() -> Iterator[Frame]:
        for frame in source:
            if clip.drawn or (frame.index or 0) >= first:  # a video cannot be drawn from its middle
                waiting.append(frame)
                yield frame

    with ExitStack() as stack:
        draw = stack.enter_context(drawing_on(clip.drawn, clip.rate, detector.labels, failures))
        stream = stack.enter_context(closing(detector.stream(wanted(), **settings.options)))
        # A URL cannot be resumed, and may have no end.
        ending = until_interrupted(stream) if opening.is_url(clip.source) else nullcontext(stream)
        try:
            for found in stack.enter_context(ending):
                index = (frame := waiting.popleft()).index or 0
                progress("detecting", min(1, index / clip.frames) if clip.frames else None)
                shrunk.look_at_frame(frame)
                if index >= first:
                    output.add(entries(frame, found, name, detector.labels))
                draw(frame, found)
        except (BadInput, Unavailable) as error:
            if not output.done.images:
                raise
            is_broken = True
            log.warning("%s The results end there.", error)
    return RunSummary(time.monotonic() - started, source.lost + is_broken, failures.has_any)


def entries(frame: Frame, found: Detections, name: str, labels: Sequence[str]) -> Iterator[dict[str, object]]:
    when = {"source": name, "frame": frame.index, "time": round(frame.time or 0, 6)}
    when |= {"received": round(frame.received, 3)} if frame.received else {}
    return (each | when for each in results.entries(found, frame.index or 0, name, labels, NUMBERING))
