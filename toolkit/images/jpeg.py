"""Decoding JPEG files on many threads. Pillow's copies and its reading of headers would hold the GIL."""

import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile

from toolkit.images.decoding import CUT_SHORT, Encoded, unreadable

_MOST_BYTES = 64 << 20
_MOST_IDLE = 16


class JpegHeader(NamedTuple):
    width: int
    height: int
    components: int
    orientation: int


class DirectDecoder:
    """Thread-safe. It decodes into memory that it uses again, since new pages stall the other threads."""

    def __init__(self) -> None:
        self._idle: deque[mmap.mmap] = deque(maxlen=_MOST_IDLE)

    def decode(self, file: Encoded, header: JpegHeader) -> np.ndarray | None:
        """RGB as stored, with a gap after each pixel. None for a file that is grey, huge or damaged."""
        size = header.height * header.width * 4
        if header.components != 3 or size > _MOST_BYTES:
            return None
        block = self._block(size)
        pixels = np.ndarray((header.height, header.width, 4), np.uint8, block)
        weakref.finalize(pixels, self._idle.append, block)
        try:
            target = Image.frombuffer("RGBX", header[:2], pixels, "raw", "RGBX", 0, 1)
            target.frombytes(file.content, "jpeg", "RGBX", "")
            return pixels[..., :3]
        except ValueError as error:
            if "not enough" not in str(error) or ImageFile.LOAD_TRUNCATED_IMAGES:
                return None
        # Letting Pillow fail too would leave an image's worth of freed memory with each thread.
        raise unreadable(file.name, CUT_SHORT)

    def _block(self, size: int) -> mmap.mmap:
        with suppress(IndexError):
            if len(block := self._idle.pop()) >= size:
                return block
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
