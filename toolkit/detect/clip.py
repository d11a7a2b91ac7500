"""Streaming a video through a detector, into results and a copy with the boxes drawn in."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from PIL import Image

from toolkit.detect import results
from toolkit.detect.output import Output
from toolkit.detect.pictures import Failures
from toolkit.detect.run import Outcome, Settings
from toolkit.errors import BadInput
from toolkit.runtime.detections import Detections
from toolkit.runtime.detector import Detector
from toolkit.runtime.frame import Frame
from toolkit.runtime.tasks import draw_detections
from toolkit.runtime.video import opening
from toolkit.runtime.video.reading import frames
from toolkit.system.files import refuse_overwrite, replacing
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)

NUMBERING = results.Numbering(
    range(1, 1 << 62), None, "frame counts from 0, and image_id from 1; category_id is the model's label."
)
_MARK = "Drawn by wtk"
_TICK = Fraction(1, 90_000)


@dataclass(frozen=True)
class Clip:
    source: str
    frames: int  # 0 where the container does not say
    rate: Fraction
    drawn: Path | None

    @property
    def identity(self) -> dict[str, object]:
        """What a resumed run must have in common with this one."""
        with suppress(OSError):
            return {"video": f"{_file_name(self.source)} {Path(self.source).stat().st_size}"}
        return {"video": _file_name(self.source)}


def _file_name(source: str) -> str:
    """A URL goes by its host, unless it is plainly that of a video file."""
    if not opening.is_url(source):
        return Path(source).name
    plain = re.fullmatch(r"https?://[^?#]*/([\w.-]+)([?#].*)?", source)
    is_file = plain and Path(plain[1]).suffix.lower() in opening.SUFFIXES
    return plain[1] if plain and is_file else opening.name_of(source).partition("://")[2]


def is_video(source: str) -> bool:
    return opening.is_url(source) or (
        Path(source).suffix.lower() in opening.SUFFIXES and not Path(source).is_dir()
    )


def plan_clip(source: str, annotations: Path | None, pictures: Path | None) -> Clip:
    """Everything that can be refused before the model is loaded."""
    if annotations:
        raise BadInput("--annotations gives ids to images, and this is a video. Drop it.")
    if pictures and pictures.exists() and not pictures.is_dir():
        raise BadInput(f"--pictures {pictures} is a file. Name a folder.")
    name = Path(_file_name(source))
    drawn = (
        pictures / f"{name.stem if name.suffix.lower() in opening.SUFFIXES else name}.mp4"
        if pictures
        else None
    )
    if drawn:
        refuse_overwrite(
            drawn,
            lambda path: _is_drawn(path) and path.resolve() != Path(source).resolve(),
            "give --pictures another folder",
        )
    if opening.is_live(source):
        opening.import_av()
        return Clip(source, 0, Fraction(25), drawn)
    with opening.open_video(source) as stream:
        return Clip(source, stream.frames, stream.guessed_rate or Fraction(25), drawn)


def _is_drawn(path: Path) -> bool:
    with suppress(BadInput), opening.open_video(path) as stream:
        return stream.container.metadata.get("comment") == _MARK
    return False


def detect_clip(
    detector: Detector, clip: Clip, output: Output, settings: Settings, progress: Progress
) -> Outcome:
    started, first, is_broken, failures = time.monotonic(), output.done.images, False, Failures()
    name, waiting = _file_name(clip.source), deque[Frame]()
    source = frames(clip.source, decode=settings.decode)

    def wanted() -> Iterator[Frame]:
        for frame in source:
            if clip.drawn or (frame.index or 0) >= first:  # a video cannot be drawn from its middle
                waiting.append(frame)
                yield frame

    with ExitStack() as stack:
        draw = stack.enter_context(_trying(clip, detector.labels, failures))
        results_of = detector.stream(wanted(), settings.threshold, workers=settings.workers)
        try:
            for found in stack.enter_context(closing(results_of)):
                index, time_s = (frame := waiting.popleft()).index or 0, round(frame.time or 0, 6)
                progress("detecting", min(1, index / clip.frames) if clip.frames else None)
                if index >= first:
                    entries = results.entries(found, index, name, detector.labels, NUMBERING)
                    output.add(entry | {"frame": index, "time": time_s} for entry in entries)
                draw(frame, found)
        except BadInput as error:
            if not output.done.images:
                raise
            is_broken = True
            log.warning("%s The results end there.", error)
        except KeyboardInterrupt:
            if not (output.done.images and opening.is_url(clip.source)):  # a camera has no other end
                raise
    return Outcome(time.monotonic() - started, source.lost + is_broken, failures.has_any)


@contextmanager
def _trying(
    clip: Clip, labels: Sequence[str], failures: Failures
) -> Iterator[Callable[[Frame, Detections], None]]:
    """Drawing that gives up, and leaves no file, when it cannot be written. The results go on without it."""
    errors, draw = (OSError, opening.import_av().FFmpegError), None

    @contextmanager
    def giving_up() -> Iterator[None]:
        try:
            yield
        except errors as error:
            with suppress(*errors):
                drawing.__exit__(type(error), error, None)
            failures.add(clip.drawn or Path(), error)

    def try_to_draw(frame: Frame, found: Detections) -> None:
        if draw and not failures.has_any:
            with giving_up():
                draw(frame, found)

    with ExitStack() as drawing:
        with giving_up():
            draw = drawing.enter_context(_drawing(clip.drawn, clip.rate, labels)) if clip.drawn else None
        yield try_to_draw
        with giving_up():
            drawing.close()


@contextmanager
def _drawing(
    path: Path, rate: Fraction, labels: Sequence[str]
) -> Iterator[Callable[[Frame, Detections], None]]:
    av, last = opening.import_av(), -1
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = _MARK
        stream = container.add_stream("h264", rate, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.time_base = _TICK

        def draw(frame: Frame, found: Detections) -> None:
            nonlocal last
            image = Image.fromarray(frame.array())
            draw_detections(image, found, labels)
            # H.264 needs even sides.
            image = image.crop((0, 0, image.width + image.width % 2, image.height + image.height % 2))
            if last < 0:
                stream.width, stream.height = image.size
            picture = av.VideoFrame.from_image(image)
            picture.pts = last = max(round((frame.time or 0) / _TICK), last + 1)
            picture.time_base = _TICK
            container.mux(stream.encode(picture))

        yield draw
        container.mux(stream.encode())
