"""Saving a view of reports, over nothing but an earlier one."""

from pathlib import Path

from toolkit.errors import BadInput
from toolkit.report import html, markdown, spreadsheet
from toolkit.report.comparison import Overview
from toolkit.report.document import Sheet
from toolkit.system.files import write_atomic

PAGE = "report.html"
FORMATS = {"html": html, "md": markdown, "csv": spreadsheet}


def is_foreign_view(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return path.is_symlink() or path.exists()
    with path.open("rb") as file:
        start = file.read(300).decode(errors="replace")
    return not any(view.MARK in start for view in FORMATS.values())


def refuse_foreign_view(path: Path) -> None:
    if is_foreign_view(path):
        raise BadInput(f"{path} exists and wtk did not make it. Move it away, or give -o another name.")


def write_view(path: Path, kind: str, overview: Overview | Sheet) -> None:
    refuse_foreign_view(path)
    text = FORMATS[kind].render(overview)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Excel reads a CSV file as UTF-8 only if it has the mark, which other readers can do without.
    encoding = "utf-8-sig" if kind == "csv" and not text.isascii() else "utf-8"
    write_atomic(path, text.encode(encoding, errors="replace"))
