"""Files that are not what their name says: the usual results of a download gone wrong."""

import zipfile
from pathlib import Path

from toolkit.errors import BadInput


def refuse_impostor(path: Path) -> None:
    if not path.is_file():
        raise BadInput(f"{path} is not a file. Check the path.")
    with path.open("rb") as file:
        start = file.read(512)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise BadInput(f"{path} is empty. Download or copy it again.")
    if text.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself. Fetch it: git lfs pull")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise BadInput(
            f"{path} is an HTML page, most likely an error or sign-in page saved by a download. "
            "Download the file itself from its direct link."
        )
    if start.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):
        raise truncated(path)


def truncated(path: Path) -> BadInput:
    return BadInput(f"{path} is truncated: it ends after {path.stat().st_size:,} bytes. Download it again.")
