"""Saving a document as a page, Markdown or CSV."""

from pathlib import Path

from toolkit.report import html, markdown, spreadsheet
from toolkit.report.document import Document
from toolkit.system.files import has_mark, refuse_overwrite, write_atomic

PAGE = "report.html"
FORMATS = {"html": html, "md": markdown, "csv": spreadsheet}


def refuse_foreign_view(path: Path) -> None:
    marks = [view.MARK.encode() for view in FORMATS.values()]
    refuse_overwrite(path, lambda path: has_mark(path, *marks), "give -o another name")


def write_view(path: Path, kind: str, document: Document) -> None:
    refuse_foreign_view(path)
    text = FORMATS[kind].render(document)
    # Excel reads a CSV file as UTF-8 only if it has the mark, which other readers can do without.
    encoding = "utf-8-sig" if kind == "csv" and not text.isascii() else "utf-8"
    write_atomic(path, text.encode(encoding, errors="replace"))
