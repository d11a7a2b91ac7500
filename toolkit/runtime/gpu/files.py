"""Reading a batch of files for the GPU's decoder, in one call to C."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.images.decoding import Encoded, read_file
from toolkit.runtime.gpu import native

SOURCE = Path(__file__).with_name("files.c")
_ROOM = 16 << 20


@functools.cache
def _library() -> ctypes.CDLL | None:
    if library := native.installed(SOURCE) or native.compiled(SOURCE):
        pointer = ctypes.c_void_p
        library.read_files.argtypes = ctypes.c_size_t, pointer, pointer, ctypes.c_int64, pointer
    return library


def read_files(paths: Sequence[str | os.PathLike[str]]) -> list[Encoded | str | os.PathLike[str]]:
    """As `read_file` for each."""
    names, library = [os.fspath(path) for path in paths], _library()
    if library is None or not all(name.isprintable() for name in names):  # C would end a name at a NUL
        return list(map(read_file, paths))
    count, buffer = len(names), np.empty(_ROOM, np.uint8)
    sizes, pointers = (ctypes.c_int64 * count)(), (ctypes.c_char_p * count)(*map(os.fsencode, names))
    library.read_files(count, pointers, buffer.ctypes.data, _ROOM, sizes)
    files, left = [], buffer.data
    for path, name, size in zip(paths, names, sizes, strict=True):
        files.append(Encoded(name, bytes(left[:size])) if size else read_file(path))
        left = left[size:]
    return files
