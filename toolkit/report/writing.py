"""Saving a view of reports, over nothing but an earlier one."""

from pathlib import Path

from toolkit.errors import BadInput
from toolkit.files import write_atomic
from toolkit.report import markdown, page, spreadsheet
from toolkit.report.overview import Overview

PAGE = "report.html"
FORMATS = {"html": page, "md": markdown, "csv": spreadsheet}


def refuse_foreign_view(path: Path) -> None:
    if not (path.exists() or path.is_symlink()):
        return
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            start = file.read(300).decode(errors="replace")
        if any(view.MARK in start for view in FORMATS.values()):
            return
    raise BadInput(f"{path} exists and wtk did not make it. Move it away, or give -o another name.")


def write_view(path: Path, kind: str, overview: Overview) -> None:
    refuse_foreign_view(path)
    text = FORMATS[kind].render(overview)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Excel reads a CSV file as UTF-8 only if it has the mark, which other readers can do without.
    encoding = "utf-8-sig" if kind == "csv" and not text.isascii() else "utf-8"
    write_atomic(path, text.encode(encoding, errors="replace"))
