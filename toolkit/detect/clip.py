"""Streaming a video through a detector, into results and a copy with the boxes drawn in."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from toolkit.detect import results
from toolkit.detect.run import Outcome
from toolkit.errors import BadInput
from toolkit.package.literals import Decode
from toolkit.runtime import video
from toolkit.runtime.detections import Detections
from toolkit.runtime.detector import Detector
from toolkit.runtime.frame import Frame
from toolkit.runtime.tasks import draw_detections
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


def is_video(source: str) -> bool:
    return video.is_url(source) or (
        Path(source).suffix.lower() in video.SUFFIXES and not Path(source).is_dir()
    )


def plan_clip(source: str, annotations: Path | None, pictures: Path | None) -> Clip:
    """Everything that can be refused before the model is loaded."""
    if annotations:
        raise BadInput("--annotations gives ids to images, and this is a video. Drop it.")
    if pictures and pictures.exists() and not pictures.is_dir():
        raise BadInput(f"--pictures {pictures} is a file. Name a folder.")
    drawn = pictures / f"{Path(video.name_of(source)).stem}.mp4" if pictures else None
    if drawn:
        refuse_overwrite(
            drawn,
            lambda path: _is_drawn(path) and path.resolve() != Path(source).resolve(),
            "give --pictures another folder",
        )
    if video.is_live(source):
        video.import_av()
        return Clip(source, 0, Fraction(25), drawn)
    with video.open_video(source) as stream:
        return Clip(source, stream.frames, stream.guessed_rate or Fraction(25), drawn)


def _is_drawn(path: Path) -> bool:
    with suppress(BadInput), video.open_video(path) as stream:
        return stream.container.metadata.get("comment") == _MARK
    return False


def detect_clip(
    detector: Detector,
    clip: Clip,
    file: BinaryIO,
    threshold: float,
    workers: int,
    decode: Decode,
    progress: Progress,
) -> Outcome:
    started, count, failures = time.monotonic(), 0, 0
    name, waiting = Path(video.name_of(clip.source)).name, deque[Frame]()

    def frames() -> Iterator[Frame]:
        for frame in video.frames(clip.source, decode=decode):
            waiting.append(frame)
            yield frame

    def entries() -> Iterator[dict[str, object]]:
        nonlocal count, failures
        try:
            for found in found_in_frames:
                frame, count = waiting.popleft(), count + 1
                progress("detecting", min(1, count / clip.frames) if clip.frames else None)
                for entry in results.entries(found, count - 1, name, detector.labels, NUMBERING):
                    yield entry | {"frame": frame.index, "time": round(frame.time or 0, 6)}
                if draw:
                    draw(frame, found)
        except BadInput as error:
            if not count:
                raise
            failures = 1
            log.warning("%s The results end there.", error)
        except KeyboardInterrupt:
            if not (count and video.is_url(clip.source)):  # a camera has no other end
                raise

    with (
        _drawing(clip.drawn, clip.rate, detector.labels) if clip.drawn else nullcontext() as draw,
        closing(detector.stream(frames(), threshold, workers=workers)) as found_in_frames,
    ):
        boxes = results.write_entries(file, entries())
    return Outcome(boxes, count, failures, 0, time.monotonic() - started)


@contextmanager
def _drawing(
    path: Path, rate: Fraction, labels: Sequence[str]
) -> Iterator[Callable[[Frame, Detections], None]]:
    av, last = video.import_av(), -1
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
            # Times start again where recordings were joined.
            stated = round((frame.time or 0) / _TICK)
            picture.pts = last = stated if stated > last else last + round(1 / rate / _TICK)
            picture.time_base = _TICK
            container.mux(stream.encode(picture))

        yield draw
        container.mux(stream.encode())
