"""A copy of a video with the boxes drawn in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path

from PIL import Image

from toolkit.detect.pictures import Failures
from toolkit.errors import BadInput
from toolkit.runtime.detections import Detections
from toolkit.runtime.frame import Frame
from toolkit.runtime.tasks import draw_detections
from toolkit.runtime.video import opening
from toolkit.system.files import refuse_overwrite, replacing

USUAL_RATE = Fraction(25)  # only a hint to the encoder, since each frame has its own time
_MARK = "Drawn by wtk"
_TICK = Fraction(1, 90_000)

Draw = Callable[[Frame, Detections], None]


def plan_drawn(name: str, source: str, folder: Path) -> Path:
    """Where a source's copy goes, once it is known that it would replace no other file."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"--pictures {folder} is a file. Name a folder.")
    is_video = Path(name).suffix.lower() in opening.SUFFIXES
    path = folder / f"{Path(name).with_suffix('') if is_video else name}.mp4"
    refuse_overwrite(
        path,
        lambda each: is_drawn(each) and each.resolve() != Path(source).resolve(),
        "give --pictures another folder",
    )
    return path


def is_drawn(path: Path) -> bool:
    with suppress(BadInput), opening.open_video(path) as stream:
        return stream.container.metadata.get("comment") == _MARK
    return False


@contextmanager
def drawing_on(
    path: Path | None, rate: Fraction, labels: Sequence[str], failures: Failures
) -> Iterator[Draw]:
    """Drawing that gives up, and leaves no file, when it cannot be written. The results go on without it."""
    errors, draw = (OSError, opening.import_av().FFmpegError), None

    @contextmanager
    def giving_up() -> Iterator[None]:
        try:
            yield
        except errors as error:
            with suppress(*errors):
                drawing.__exit__(type(error), error, None)
            failures.add(path or Path(), error)

    def try_to_draw(frame: Frame, found: Detections) -> None:
        if draw and not failures.has_any:
            with giving_up():
                draw(frame, found)

    with ExitStack() as drawing:
        with giving_up():
            draw = drawing.enter_context(_drawing(path, rate, labels)) if path else None
        yield try_to_draw
        with giving_up():
            drawing.close()


@contextmanager
def _drawing(path: Path, rate: Fraction, labels: Sequence[str]) -> Iterator[Draw]:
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
