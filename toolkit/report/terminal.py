"""A document as tables and sentences that fit 100 columns."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from toolkit.errors import printable
from toolkit.report.document import Document, Marked, Statement, Table

_COLOURS = {"good": "green", "warn": "yellow", "bad": "red", "": ""}


def render(document: Document) -> RenderableType:
    pieces = [piece for block in _blocks(document) if block for piece in (Text(), *block)]
    ending = [Text(printable(document.ending), no_wrap=True, overflow="ignore")] if document.ending else []
    return Group(*pieces[1:], *ending)


def _blocks(document: Document) -> Iterator[list[RenderableType]]:
    if document.title:
        yield [_text(document.title, "bold"), *(_text(line, "dim") for line in document.legend)]
    yield from (_table(table) for table in document.tables if table.rows)
    for finding in document.findings:
        title = Text.assemble(("Finding", "bold yellow"), ": ", _text(finding.title, "bold"))
        cause = [_item(finding.cause, "dim")] if finding.cause else []
        yield [title, *map(_item, finding.evidence), *cause, _item(f"Remedy: {finding.remedy}")]
    yield [line for note in document.notes for line in _statement(note)]
    for part in document.parts:
        yield from _blocks(part)
    yield from (_statement(each) for each in reversed(document.summary) if not each.logged)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _item(text: str, style: str = "") -> RenderableType:
    return Padding(_text(text, style), (0, 0, 0, 2), expand=False)


def _statement(statement: Statement) -> list[RenderableType]:
    return [
        _text(statement.lead, f"bold {_COLOURS[statement.tone]}" if statement.tone else ""),
        *map(_item, statement.lines),
    ]


def _table(table: Table) -> list[RenderableType]:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, header in enumerate(table.headers):
        is_short = not index and all(len(str(cells[0])) < 20 for cells in table.rows)
        is_figure = index and not table.prose
        grid.add_column(
            _text(header), justify="right" if is_figure else "left", no_wrap=is_short, overflow="fold"
        )
    for cells in table.rows:
        texts = (_text(str(cell), _COLOURS[cell.tone] if isinstance(cell, Marked) else "") for cell in cells)
        grid.add_row(*texts, style="bold green" if cells[0] == table.chosen else "")
    return [
        *[_text(table.title, "bold")] * bool(table.title),
        grid,
        *[_text(table.note, "dim")] * bool(table.note),
    ]
