"""A document as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Iterable, Iterator

from toolkit.errors import printable
from toolkit.report.document import Document, Statement, Table

MARK = "<!-- Written by wtk -->"


def render(document: Document) -> str:
    return "\n\n".join(block for block in (MARK, *_blocks(document)) if block) + "\n"


def _blocks(document: Document) -> Iterator[str]:
    yield document.title and f"# {_text(document.title)}"
    yield from map(_statement, document.summary)
    yield from (block for table in document.tables if table.rows for block in _table(table))
    yield from map(_statement, document.notes)
    yield "## Findings" if document.findings else ""
    for finding in document.findings:
        yield f"### {_text(finding.title)}"
        yield _list(finding.evidence)
        yield f"{_text(finding.cause)} **Remedy:** {_text(finding.remedy)}".strip()
    if document.environment:
        yield "## Environment"
        yield _list([*(f"{name}: {value}" for name, value in document.environment.items()), *document.legend])
    if document.command:
        yield "To reproduce it:"
        yield "\n".join(f"    {printable(line)}" for line in document.command.splitlines())
    for part in document.parts:
        yield from _blocks(part)
    if document.ending:
        yield from ("To load the choice:", f"    {printable(document.ending)}")


def _text(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$#@])", r"\\\1", printable(" ".join(str(text).split())))


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _statement(statement: Statement) -> str:
    return f"**{_text(statement.lead)}**\n\n{_list(statement.lines)}".strip()


def _table(table: Table) -> Iterator[str]:
    header, *rows = (f"| {' | '.join(map(_text, cells))} |" for cells in (table.headers, *table.rows))
    rule = "|:--" + ("|:--" if table.prose else "|--:") * (len(table.headers) - 1) + "|"
    yield from (f"## {table.title}", "\n".join([header, rule, *rows]), _text(table.note))
