"""Reading people's text, writing files whole or not at all, and telling whether they changed."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from toolkit.errors import BadInput
from toolkit.system.scratch import scratch_file

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode(content: bytes) -> str:
    """The first of the documented encodings that fits, or "\\0" if none does."""
    from charset_normalizer import from_bytes

    # With no chunk to sample, it does not score the text, which would misread short files.
    match = from_bytes(content, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    return str(match[0]) if match else "\0"


def read_text(path: Path, flag: str, most_megabytes: int) -> str:
    """A text file or a pipe that the user named with `flag`."""
    if not path.exists() or path.is_dir():
        raise BadInput(f"{flag} {path} {'is a folder' if path.is_dir() else 'does not exist'}. Name a file.")
    with path.open("rb") as file:
        limit = most_megabytes << 20
        if path.stat().st_size > limit or len(content := file.read(limit + 1)) > limit:
            raise BadInput(f"{flag} {path} is over the limit of {most_megabytes} MB. Give a smaller file.")
    text = decode(content)
    if "\0" in text[:4096]:
        raise BadInput(
            f"{flag} {path} is not text. Unpack an archive, or save the file as UTF-8 text or CSV."
        )
    return text


def has_mark(path: Path, *marks: bytes) -> bool:
    """Whether this is a regular file with one of `marks` near its start."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                start = file.read(300)
            return any(mark in start for mark in marks)
    return False


def refuse_overwrite(path: Path, is_own: Callable[[Path], object], remedy: str) -> None:
    """The one guard against replacing a file that wtk did not make."""
    if os.path.lexists(path) and not is_own(path):
        raise BadInput(f"{path} exists and wtk did not make it. Move it away, or {remedy}.")


def write_atomic(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_file(path.parent) as draft:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
