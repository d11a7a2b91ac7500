"""Saying, once, that pictures are shrunk so far that small objects are lost."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.images.decoding import upright_size
from toolkit.images.tiling import MUCH_SHRUNK, Tiling, shrinking
from toolkit.package.manifest import Manifest
from toolkit.package.sizes import format_sizes
from toolkit.runtime.frame import Frame
from toolkit.runtime.gpu.pixels import Pixels

log = logging.getLogger(__name__)

_SAMPLE = 100  # of a folder's files


class ShrinkWatch:
    def __init__(self, manifest: Manifest, tiling: Tiling | None) -> None:
        self._canvases = [each.canvas for each in manifest.variants if each.canvas]
        self._tiling, self._has_spoken = tiling, False
        self._seen: set[tuple[int, int]] = set()  # a video's frames share one size

    def look_at_files(self, files: Sequence[Path]) -> None:
        for file in files[:: max(1, len(files) // _SAMPLE)]:
            if self._has_spoken:
                return
            with suppress(BadInput):  # reading it will say why
                self._look(*upright_size(file))

    def look_at_frame(self, frame: Frame) -> None:
        assert isinstance(frame.content, Pixels)
        self._look(frame.content.shape[1], frame.content.shape[0])

    def _look(self, width: int, height: int) -> None:
        if self._has_spoken or (width, height) in self._seen:
            return
        self._seen.add((width, height))
        factor = shrinking(width, height, self._canvases, self._tiling and self._tiling.size)
        if factor < MUCH_SHRUNK:
            return
        self._has_spoken, own = True, format_sizes([self._canvases[0].size])
        what = "Each tile" if self._tiling else f"A picture of {width:,} by {height:,} pixels"
        log.warning(
            "%s is shrunk %.1f times to fit the input size, so small objects may be lost. If you have such "
            "objects, try --tile %s, or let wtk compare --tile auto choose.",
            what,
            factor,
            own,
        )
