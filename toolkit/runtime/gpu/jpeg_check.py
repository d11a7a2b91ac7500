"""Reading JPEG files and their headers, and finding damage in their scans, in C."""

import ctypes
import functools
import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.decoding import Encoded, orientation
from toolkit.images.jpeg import JpegHeader
from toolkit.runtime.gpu import native
from toolkit.runtime.gpu.calls import address_of

SOURCE = Path(__file__).with_name("jpeg_check.c")

Found = tuple[int, int, JpegHeader]  # a file's address, its bytes and its header


class JpegCheck:
    def __init__(self, library: ctypes.CDLL) -> None:
        word = ctypes.c_uint64
        # It takes a microsecond, and giving up the GIL takes many.
        self._headers = ctypes.PYFUNCTYPE(None, word, word, word, word)(("jpeg_headers", library))
        self._read = ctypes.CFUNCTYPE(None, word, word, word, word, word)(("read_paths", library))
        self.function = address_of(library.jpeg_check)  # for `Calls`

    def header(self, file: Encoded) -> JpegHeader | None:
        (found,) = self.survey([file])
        return found[2] if found else None

    def survey(self, images: Sequence[object], room: np.ndarray | None = None) -> list[Found | None]:
        """None for anything but a baseline JPEG. Paths are read into `room`, as far as they fit."""
        count, names = len(images), [b"" if type(each) is Encoded else _path(each) for each in images]
        contents = [each.content if type(each) is Encoded else b"" for each in images]
        pointers = (ctypes.c_char_p * count)(
            *[content or name for content, name in zip(contents, names, strict=True)]
        )
        sizes, facts = array("q", map(len, contents)), array("i", bytes(16 * count))
        tables = count, ctypes.addressof(pointers), sizes.buffer_info()[0]
        if room is not None and any(names):
            self._read(*tables, room.ctypes.data, len(room))
        self._headers(*tables, facts.buffer_info()[0])
        found: list[Found | None] = [None] * count
        for at, address in enumerate(array("q", bytes(pointers))):
            width, height, may_be_turned, components = facts[4 * at : 4 * at + 4]
            try:
                turn = orientation(Encoded("", ctypes.string_at(address, sizes[at]))) if may_be_turned else 1
            except BadInput:
                continue
            if width:
                found[at] = address, sizes[at], JpegHeader(width, height, components, turn)
        return found


def _path(image: object) -> bytes:
    """Empty for anything that C cannot take as one."""
    try:
        path = os.fsencode(image)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return b""
    return b"" if b"\0" in path else path


@functools.cache
def jpeg_check() -> JpegCheck | None:
    """None without a C compiler."""
    library = native.library(SOURCE)
    return JpegCheck(library) if library else None
