"""Reading people's text, writing files whole or not at all, and telling whether they changed."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from toolkit.errors import BadInput


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))  # knows UTF-8 and UTF-16, with marks or without
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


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
        raise BadInput(f"{flag} {path} is not text. Unpack an archive, or save a spreadsheet as CSV.")
    return text


def write_atomic(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` only if the block ends well."""
    draft = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
