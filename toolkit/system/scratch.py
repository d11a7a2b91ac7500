"""Temporary files and folders that a kill does not leave behind for good.

Each is locked while it is in use. The system drops the lock when its process dies, and the next wtk command
that works in the same folder deletes whatever is unlocked.
"""

import fcntl
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".wtk-scratch-"


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def sweep(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)
            finally:
                os.close(handle)


# Listing a folder for each of its many files would take quadratic time.
_sweep_once = functools.lru_cache(1024)(sweep)


@contextmanager
def _held(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    while True:
        create(path := folder / f"{_PREFIX}{uuid.uuid4().hex[:12]}")
        try:
            handle = os.open(path, os.O_RDONLY)
        except FileNotFoundError:  # another process swept it before it was locked
            continue
        try:
            with suppress(OSError):  # a file system without locks cannot be swept either
                fcntl.flock(handle, fcntl.LOCK_SH)
            if path.exists():
                yield path
                return
        finally:
            _remove(path)
            os.close(handle)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """In `parent`, or in the system's temporary folder."""
    sweep(parent := parent or Path(tempfile.gettempdir()))
    with _held(parent, lambda path: path.mkdir(mode=0o700)) as path:
        yield path


@contextmanager
def scratch_file(parent: Path) -> Iterator[Path]:
    _sweep_once(parent.absolute())
    with _held(parent, lambda path: path.touch(exist_ok=False)) as path:
        yield path
