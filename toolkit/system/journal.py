"""Changing several files of a folder at once, so that a kill leaves all of the change or none of it.

The new files gather in a hidden folder. One rename of that folder commits the change. Moving its files into
place needs no free space, and whoever opens the folder next finishes that if it was cut short.
"""

import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.errors import BadInput
from toolkit.system.scratch import scratch_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)

_LOCK, _DECIDED = ".wtk.lock", ".wtk-decided-"
_DROP = "~"  # before a name: delete that file. No file of a package starts so.


@contextmanager
def holding(folder: Path, *guarded: str) -> Iterator[Path]:
    """Hold the folder against other writers, and yield a scratch folder in it.

    If none of the `guarded` names exists afterwards, no trace is left.
    """
    created = not folder.exists()
    lock = _lock(folder)
    try:
        with scratch_folder(folder) as scratch:
            yield scratch
    finally:
        with suppress(OSError):
            # The lock's file stays with anything that it guards, since deleting it lets a second holder in.
            if not any((folder / each).exists() for each in guarded):
                (folder / _LOCK).unlink()
                if created:
                    folder.rmdir()
        lock.release()


def _lock(folder: Path) -> "BaseFileLock":
    from filelock import FileLock, Timeout

    has_said = False
    while True:
        # Afresh each time: a holder that fails deletes the lock's file, and perhaps the folder.
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK)
        try:
            lock.acquire(timeout=0)
        except (Timeout, FileNotFoundError):
            if not has_said:
                log.warning("Waiting for another wtk command that is changing %s.", folder)
            has_said = True
            time.sleep(0.05)
        else:
            return lock


def change(folder: Path, staging: Path, new: Iterable[str], dropped: Iterable[str], last: str) -> None:
    """Move the `new` files and then `last` from `staging` into `folder`, and delete the `dropped`."""
    entry = staging / uuid.uuid4().hex
    entry.mkdir()
    for name in (*new, last):
        with (staging / name).replace(entry / name).open("rb") as file:
            os.fsync(file.fileno())
    for name in dropped:
        (entry / f"{_DROP}{name}").touch()
    entry.rename(folder / f"{_DECIDED}{entry.name}")
    finish(folder, last)


def finish(folder: Path, last: str) -> None:
    """Complete a decided change. Several processes may do so at once: each step succeeds for one of them."""
    for entry in folder.glob(f"{_DECIDED}*"):
        try:
            with suppress(FileNotFoundError):
                for path in sorted(entry.iterdir(), key=lambda each: each.name == last):
                    _apply(path, folder)
                entry.rmdir()
        except OSError as error:
            raise BadInput(
                f"A change to {folder} was cut short, and finishing it failed ({error.strerror}). "
                "Open the package once as a user who may write to it."
            ) from error


def _apply(path: Path, folder: Path) -> None:
    with suppress(FileNotFoundError):
        if path.name.startswith(_DROP):
            (folder / path.name.removeprefix(_DROP)).unlink(missing_ok=True)
            path.unlink()
        else:
            path.replace(folder / path.name)
