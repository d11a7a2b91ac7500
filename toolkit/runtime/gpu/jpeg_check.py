"""Reading JPEG files' headers, and finding damage in their scans, in C."""

import ctypes
import functools
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.images.decoding import Encoded, orientation
from toolkit.images.jpeg import JpegHeader
from toolkit.runtime.gpu import native
from toolkit.runtime.gpu.calls import address_of

SOURCE = Path(__file__).with_name("jpeg_check.c")

_Facts = ctypes.c_int64 * 4


class JpegCheck:
    def __init__(self, library: ctypes.CDLL) -> None:
        # It takes a microsecond, and giving up the GIL takes many.
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p)
        self._read_facts = signature(("jpeg_facts", library))
        self.functions = address_of(library.jpeg_facts), address_of(library.jpeg_is_whole)  # for C to call

    def pixels(self, content: bytes) -> int:
        """0 for anything but a baseline JPEG."""
        return facts[0] * facts[1] if self._read_facts(content, len(content), facts := _Facts()) else 0

    def header(self, file: Encoded) -> JpegHeader | None:
        """None for anything but a baseline JPEG."""
        if not self._read_facts(file.content, len(file.content), facts := _Facts()):
            return None
        width, height, may_be_turned, components = facts
        try:
            return JpegHeader(width, height, components, orientation(file) if may_be_turned else 1)
        except BadInput:
            return None


@functools.cache
def jpeg_check() -> JpegCheck | None:
    """None without a C compiler."""
    library = native.library(SOURCE)
    return JpegCheck(library) if library else None
