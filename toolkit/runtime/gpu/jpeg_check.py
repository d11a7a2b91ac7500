"""Reading a JPEG's header and finding damage in its scan, in C."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.images.decoding import Encoded, orientation
from toolkit.images.jpeg import JpegHeader
from toolkit.runtime.gpu import native
from toolkit.runtime.gpu.calls import address_of

SOURCE = Path(__file__).with_name("jpeg_check.c")


class JpegCheck:
    def __init__(self, library: ctypes.CDLL) -> None:
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        # It takes a microsecond, and giving up the GIL takes many.
        self._header = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, size, pointer)(("jpeg_header", library))
        self.function = address_of(library.jpeg_check)  # for `Calls`

    def header(self, file: object) -> JpegHeader | None:
        """None for anything but a baseline JPEG."""
        facts = (ctypes.c_int32 * 4)()
        if isinstance(file, Encoded) and self._header(file.content, len(file.content), facts):
            width, height, has_metadata, components = facts
            with suppress(BadInput):
                return JpegHeader(width, height, components, orientation(file) if has_metadata else 1)
        return None


@functools.cache
def jpeg_check() -> JpegCheck | None:
    """None without a C compiler."""
    library = native.installed(SOURCE) or native.compiled(SOURCE)
    return JpegCheck(library) if library else None
