"""`wtk compare --cameras`: its flags, and the arrivals that they ask for."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from toolkit.errors import BadInput

if TYPE_CHECKING:
    from toolkit.records.schema import Arrivals

Cameras = Annotated[
    str | None, Option(metavar="N|max", help="Play --clip as this many cameras, and judge --p99 there.")
]
ClipFile = Annotated[
    Path | None, Option("--clip", metavar="FILE", help="For --cameras, a recording from one of yours.")
]
Fps = Annotated[
    float | None, Option(metavar="N", help="Frames a second of each camera. Default: the clip's own.")
]


def arrivals(cameras: str | None, clip: Path | None, fps: float | None) -> "Arrivals | None":
    from toolkit.measure.footage import MOST_FPS, read_footage, refuse_damaged
    from toolkit.records.schema import Arrivals
    from toolkit.runtime.cameras.watch import MOST_CAMERAS

    if cameras is None:
        if clip or fps is not None:
            raise BadInput("--clip and --fps are for --cameras. Add that, as in --cameras max.")
        return None
    is_max = cameras.strip().lower() == "max"
    if not (is_max or (re.fullmatch(r"[0-9]{1,4}", cameras.strip()) and 1 <= int(cameras) <= MOST_CAMERAS)):
        raise BadInput(f"--cameras {cameras!r} is no number of cameras. Use 1 to {MOST_CAMERAS}, or max.")
    if clip is None:
        raise BadInput("--cameras needs a video to play. Add --clip with a recording from one of yours.")
    if fps is not None and not 0.1 <= fps <= MOST_FPS:
        raise BadInput(f"--fps {fps:g} is out of range. Use a number from 0.1 to {MOST_FPS}.")
    refuse_damaged(footage := read_footage(clip, fps))
    played = footage.clip
    return Arrivals(rate=None if is_max else int(cameras) * played.fps, input=played)
