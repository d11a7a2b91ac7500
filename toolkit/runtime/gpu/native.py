"""wtk's C code, which installing it compiles."""

import ctypes
import functools
import subprocess
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path


def library_path(source: Path) -> Path:
    """Named for its source, as in hatch_build.py, so that a checkout never runs a stale build."""
    return source.with_name(f"{source.stem}-{zlib.crc32(source.read_bytes()):08x}.so")


def installed(source: Path) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(str(library_path(source)))
    return None


def compiled(source: Path) -> ctypes.CDLL | None:
    """For this process alone, where wtk runs from a checkout or was installed without a compiler."""
    with suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
        built = Path(folder, library_path(source).name)
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True, capture_output=True
        )
        return ctypes.CDLL(str(built))
    return None


@functools.cache
def library(source: Path) -> ctypes.CDLL | None:
    """None without a C compiler."""
    return installed(source) or compiled(source)
