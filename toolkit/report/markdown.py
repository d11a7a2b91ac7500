"""Reports as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from toolkit.records import formatting
from toolkit.records.schema import Finding, Report
from toolkit.report import tables
from toolkit.report.comparison import Overview
from toolkit.report.document import Sheet

MARK = "<!-- Written by wtk -->"


def render(overview: Overview | Sheet) -> str:
    blocks = _sheet(overview) if isinstance(overview, Sheet) else _overview(overview)
    return "\n\n".join(block for block in (MARK, *blocks) if block) + "\n"


def _sheet(sheet: Sheet) -> Iterator[str]:
    yield f"# {_text(sheet.title)}"
    yield f"**{_text(sheet.study.summary)}**"
    yield from map(_text, sheet.remarks)
    yield from (block for table in sheet.tables if table.rows for block in _table(table))
    yield from _ending(sheet.study.findings, sheet.environment, sheet.study.command)


def _overview(overview: Overview) -> list[str]:
    blocks = [f"**Warning:** {_text(warning)}" for warning in overview.warnings]
    blocks += [f"**{_text(overview.purchase)}**"] if overview.purchase else []
    if len(overview.reports) > 1:
        blocks.append("# Side by side")
        blocks += [block for table in tables.side_by_side(overview.reports) for block in _table(table)]
    for label, report in overview.reports.items():
        blocks.append(f"# {_text(overview.title(label))}")
        if overview.gates and label in overview.gates:
            gate = overview.gates[label]
            blocks.append(f"**{_text(gate.summary)}**")
            blocks.append(_list([*(f"{r.row}: {r.sentence}" for r in gate.regressions), *gate.warnings]))
        blocks += _report(report)
    return blocks


def _report(report: Report) -> Iterator[str]:
    verdict = report.verdict
    yield f"**{_text(verdict.reason)}**"
    yield " ".join(map(_text, verdict.caveats))
    yield _list(f"{loser.row.name}: {loser.reason}" for loser in verdict.losers)
    for table in (tables.traffic(report), tables.speed(report), tables.accuracy(report)):
        if table and table.rows:
            yield from _table(table)
    yield _list(
        f"{kind}: {formatting.names(rows)}. {text}" for (kind, text), rows in tables.remarks(report).items()
    )
    yield from _ending(report.findings, tables.environment(report), report.command)


def _ending(
    findings: Sequence[Finding], environment: Mapping[str, str], command: str | None
) -> Iterator[str]:
    if findings:
        yield "## Findings"
    for finding in findings:
        yield f"### {_text(finding.title)}"
        yield _list(finding.evidence)
        yield f"{_text(finding.cause)} **Remedy:** {_text(finding.remedy)}".strip()
    yield "## Environment"
    yield _list(f"{name}: {value}" for name, value in environment.items())
    if command:
        yield "To reproduce it:"
        yield "\n".join(f"    {line}" for line in command.splitlines())


def _text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$#@])", r"\\\1", " ".join(text.split()))


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _table(table: tables.Table) -> Iterator[str]:
    header, *rows = (f"| {' | '.join(map(_text, cells))} |" for cells in (table.headers, *table.rows))
    yield f"## {table.title}"
    yield "\n".join(
        [header, "|:--" + ("|:--" if table.prose else "|--:") * (len(table.headers) - 1) + "|", *rows]
    )
    yield _text(table.note)
