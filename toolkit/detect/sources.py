"""The videos and cameras that a command line names."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.detect.clip import file_name, is_recording
from toolkit.detect.drawn_video import is_drawn, plan_drawn
from toolkit.errors import BadInput
from toolkit.images.finding import SUFFIXES, visible_files
from toolkit.records.formatting import counted
from toolkit.runtime.cameras.watch import links_of
from toolkit.runtime.video.opening import is_device, is_live, is_url

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WatchPlan:
    by_name: dict[str, str]
    drawn: dict[str, Path]  # empty without --pictures

    @property
    def has_cameras(self) -> bool:
        return any(map(self.is_camera, self.by_name))

    def is_camera(self, name: str) -> bool:
        return is_live(source := self.by_name[name]) and not is_recording(source)


def are_watched(given: Sequence[str]) -> bool:
    """Whether these are more than one recording, one image or one folder of images."""
    if len(given) != 1:
        return bool(given)
    name, source = _named(given[0])
    if name or is_device(source) or (is_url(source) and not is_recording(source)):
        return True
    if is_url(source) or not Path(source).is_dir():
        return False
    if not (videos := _videos_among(files := visible_files(Path(source)))):
        return False
    if any(each.suffix.lower() in SUFFIXES for each in files):
        if own := [each for each in videos if not is_drawn(each)]:
            what = counted(len(own), "video")
            log.warning("%s has images, so wtk leaves out its %s. Name each video itself.", source, what)
        return False
    return True


def plan_sources(given: Sequence[str], annotations: Path | None, pictures: Path | None) -> WatchPlan:
    """Everything that can be refused before the model is loaded."""
    named = [each for text in dict.fromkeys(given) for each in _expanded(text, is_alone=len(given) == 1)]
    if annotations:
        raise BadInput("--annotations gives ids to images, and these are videos. Drop it.")
    uses = Counter(name for name, _ in named)
    by_name = {
        name if uses[name] == 1 else f"{name}#{place}": source
        for place, (name, source) in enumerate(named, 1)
    }
    links_of(by_name)
    if pictures is None:
        return WatchPlan(by_name, {})
    stems = Counter(
        Path(name).with_suffix("").as_posix().casefold() for name in by_name if is_recording(name)
    )
    drawn = {}
    for name, source in by_name.items():
        # a.mov beside a.mp4 keeps its suffix, as a.mov.mp4.
        is_ambiguous = is_recording(name) and stems[Path(name).with_suffix("").as_posix().casefold()] > 1
        drawn[name] = plan_drawn(name + ".mp4" * is_ambiguous, source, pictures)
    [(path, count)] = Counter(drawn.values()).most_common(1)
    if count > 1:
        raise BadInput(f"Two sources would both be drawn to {path}. Give one another NAME=.")
    return WatchPlan(by_name, drawn)


def _named(text: str) -> tuple[str | None, str]:
    """NAME=SOURCE, unless a file is called so."""
    match = re.fullmatch(r"(\w[\w .-]*)=(.+)", text)
    return (match[1], match[2]) if match and not os.path.lexists(text) else (None, text)


def _expanded(text: str, is_alone: bool) -> list[tuple[str, str]]:
    """Each video or camera in it, with its name."""
    name, source = _named(text)
    if not is_url(source) and (folder := Path(source)).is_dir():
        if not (videos := _videos_among(visible_files(folder))):
            raise BadInput(f"{folder} has no videos, and several sources must be videos or cameras.")
        # An earlier run's copies are no input, unless they are all that there is.
        videos = [each for each in videos if not is_drawn(each)] or videos
        within = Path(name or ("" if is_alone else folder.resolve().name))
        return [((within / each.relative_to(folder)).as_posix(), str(each)) for each in videos]
    if not (is_live(source) or is_recording(source)) and Path(source).exists():
        raise BadInput(f"{source} is not a video by its name. For several images, give their folder.")
    return [(name or file_name(source), source)]


def _videos_among(files: Sequence[Path]) -> list[Path]:
    return [each for each in files if is_recording(str(each))]
