"""A report as tables and sentences that fit 100 columns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from toolkit.analysis.gate import Gate
from toolkit.analysis.stalls import slowest_first_calls
from toolkit.analysis.verdict import inaccuracy, pace
from toolkit.package.batches import format_batches
from toolkit.records import formatting
from toolkit.records.formatting import NONE, heading, names, number, phases
from toolkit.records.schema import BatchTimes, Finding, Interval, Report, Row
from toolkit.records.statistics import P99_SAMPLES
from toolkit.report import tables
from toolkit.report.comparison import Overview
from toolkit.report.document import Sheet


def render(report: Report) -> RenderableType:
    return _spaced(_sections(report))


def render_overview(overview: Overview, brief: bool = False) -> RenderableType:
    """Several reports, or a brief one, give only their verdicts."""
    several = len(overview.reports) > 1
    sections: list[Iterator[RenderableType]] = []
    if several:
        sections += map(_plain_table, tables.side_by_side(overview.reports))
    for label, report in overview.reports.items():
        title = Text(overview.title(label), "bold")
        sections += (
            [chain([title], _failures(report), _verdict(report))] if several or brief else _sections(report)
        )
        if overview.gates and label in overview.gates:
            sections.append(_gate(overview.gates[label]))
    if overview.purchase:
        sections.append(iter([Text(overview.purchase, "bold")]))
    return _spaced(sections)


def render_sheet(sheet: Sheet) -> RenderableType:
    colour = {"good": "green", "warn": "yellow", "bad": "red"}[sheet.tone]
    ending = [Text(sheet.study.summary, f"bold {colour}"), *map(_item, sheet.remarks)]
    body = [*map(_plain_table, sheet.tables), *map(_finding, sheet.study.findings)]
    return _spaced([iter([Text(sheet.title, "bold")]), *body, iter(ending)])


def _sections(report: Report) -> list[Iterator[RenderableType]]:
    measured, sections = report.measured, [_heading(report)]
    if measured:
        sections += [_warm(report, measured), _cold(report, measured), _stalls(report, measured)]
    sections += [_plain_table(tables.traffic(report)), *map(_finding, report.findings), _remarks(report)]
    return [*sections, _losers(report), chain(_fastest(report), _verdict(report))]


def _spaced(sections: Iterable[Iterator[RenderableType]]) -> RenderableType:
    parts = [list(section) for section in sections]
    return Group(*(piece for part in parts if part for piece in (*part, Text())))


def _with_interval(value: float, interval: Interval) -> Text:
    spread = 100 * max(value - interval[0], interval[1] - value) / value
    return Text.assemble(number(value), (f" {f'±{max(spread, 1):.0f}%':>4}", "dim"))


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", no_wrap=not index, overflow="fold")
    return table


def _item(text: str, style: str = "") -> RenderableType:
    return Padding(Text(text, style), (0, 0, 0, 2), expand=False)


def _heading(report: Report) -> Iterator[RenderableType]:
    yield Text(heading(report), "bold")
    yield from (Text(f"{backend}: {text}", "dim") for backend, text in tables.ways(report).items())


def _warm(report: Report, rows: Sequence[Row]) -> Iterator[RenderableType]:
    sizes, on_gpu = report.settings.batches, report.settings.device == "cuda"
    shown, has_map = sorted({0, len(sizes) - 1}), report.inputs.annotated > 0
    yield Text("Warm calls: ms from images in host memory to detections in host memory", "bold")
    columns = [(f"batch {sizes[index]}\np50", "\np99", "GPU\nonly")[: 2 + on_gpu] for index in shown]
    table = _table(
        "\nrow", *sum(columns, ()), "rotation\nmean", "images\n/s", "\nmatched", *["\nmAP"] * has_map
    )
    for row in rows:
        cells = [cell for index in shown for cell in _batch_cells(row.batches[index])[: 2 + on_gpu]]
        table.add_row(
            row.name,
            *cells,
            _with_interval(pace(row).mean_ms, pace(row).mean_interval_ms),
            number(pace(row).images_per_s),
            _matched(report, row),
            *[f"{row.accuracy.map:.2f}" if row.accuracy and row.accuracy.map is not None else NONE] * has_map,
            style="bold green" if row.key == report.recommended else "",
        )
    yield table
    legend = "± is the 95% interval."
    if len(sizes) > 1:
        legend += f" Rotation calls sizes {format_batches(sizes)} in turn."
    if any(times.p99_interval_ms is None for row in rows for times in row.batches):
        legend += f" A p99 needs {P99_SAMPLES} samples."
    yield Text(f"{legend} {tables.agreement_note(report)}", "dim")


def _batch_cells(times: BatchTimes) -> list[RenderableType]:
    return [
        _with_interval(times.p50_ms, times.p50_interval_ms),
        number(times.p99_ms if times.p99_interval_ms else None),
        number(times.device_p50_ms),
    ]


def _matched(report: Report, row: Row) -> Text:
    if row.accuracy is None or row.accuracy.matched is None:
        return Text("not\nverified" if report.inputs.annotated else "not verified", "yellow")
    return Text(f"{row.accuracy.matched:.1%}", "bold red" if inaccuracy(row, report.settings) else "")


def _cold(report: Report, rows: Sequence[Row]) -> Iterator[RenderableType]:
    on_gpu = report.settings.device == "cuda"
    yield Text("Cold start: seconds from process start to the first result", "bold")
    columns = ["\n= imports", "\n+ CUDA", "\n+ load", "\n+ prepare", "+ first\nresult"]
    table = _table("\nrow", "empty\ncaches", "\nrestart", *columns, *["peak GPU\nMB"] * on_gpu)
    for row in rows:
        cold = row.cold
        assert cold
        table.add_row(
            row.name,
            number(row.first_start.ready_s if row.first_start else None),
            number(cold.ready_s),
            *(Text(number(value), "dim") for value in phases(cold).values()),
            *[f"{row.gpu_memory.peak_mb:,}" if row.gpu_memory else NONE] * on_gpu,
        )
    yield table


def _stalls(report: Report, rows: Sequence[Row]) -> Iterator[RenderableType]:
    sizes = report.settings.batches
    # At most eight columns, evenly spread, with the first and the last.
    shown = sorted({round(step * (len(sizes) - 1) / 7) for step in range(8)})
    yield Text("New batch size: ms of the slowest of the first three calls; ! marks a stall", "bold")
    table = _table("row", *(f"{sizes[index]} " for index in shown), "worst / warm")
    for row in rows:
        calls = slowest_first_calls(row)
        cells = [
            Text(f"{number(call.ms)}!", "bold red") if call.stalls else Text(f"{number(call.ms)} ")
            for call in (calls[index] for index in shown)
        ]
        worst = max(calls, key=lambda call: call.ratio)
        summary = f"{formatting.times(worst.ratio)}x, call {worst.call}"
        table.add_row(row.name, *cells, Text(summary, "red" if worst.stalls else ""))
    yield table


def _plain_table(content: tables.Table | None) -> Iterator[RenderableType]:
    if content and content.rows:
        yield Text(content.title, "bold")
        table = _table(*content.headers)
        table.columns[0].no_wrap = False
        for column in table.columns if content.prose else ():
            column.justify = "left"
        for cells in content.rows:
            table.add_row(*map(Text, cells))
        yield table
        if content.note:
            yield Text(content.note, "dim")


def _remarks(report: Report) -> Iterator[RenderableType]:
    for (kind, text), rows in tables.remarks(report).items():
        yield Text.assemble((kind, "bold red" if kind == "Failed" else "bold yellow"), f": {names(rows)}")
        yield _item(text)


def _failures(report: Report) -> Iterator[RenderableType]:
    return _remarks(
        report.model_copy(update={"rows": [row for row in report.rows if row.status == "failed"]})
    )


def _finding(finding: Finding) -> Iterator[RenderableType]:
    yield Text.assemble(("Finding", "bold yellow"), ": ", (finding.title, "bold"))
    yield from map(_item, finding.evidence)
    if finding.cause:
        yield _item(finding.cause, "dim")
    yield _item(f"Remedy: {finding.remedy}")


def _losers(report: Report) -> Iterator[RenderableType]:
    if report.verdict.losers:
        yield Text("Not recommended", "bold")
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        for loser in report.verdict.losers:
            grid.add_row(Text(loser.row.name), Text(loser.reason, "red" if loser.broke else ""))
        yield Padding(grid, (0, 0, 0, 2), expand=False)


def _fastest(report: Report) -> Iterator[RenderableType]:
    verdict, rows = report.verdict, {row.key: row for row in report.measured}
    if verdict.fastest:
        best, baseline = rows[verdict.fastest], report.measured[0]
        sizes = format_batches(report.settings.batches)
        line = f"Fastest correct row: {best.name}, {number(pace(best).mean_ms)} ms a call at batch {sizes}"
        if baseline is not best and baseline.key not in verdict.ties:
            line += f", {pace(baseline).mean_ms / pace(best).mean_ms:.1f} times as fast as {baseline.name}"
        yield Text(f"{line}.")
        if verdict.ties:
            yield _item(f"It is a tie with {names(verdict.ties)}: their intervals overlap.")


def _verdict(report: Report) -> Iterator[RenderableType]:
    verdict, chosen = report.verdict, report.recommended
    yield Text(verdict.reason, f"bold {'green' if chosen else 'red' if verdict.nearest_miss else 'yellow'}")
    yield from map(_item, verdict.caveats)


def _gate(gate: Gate) -> Iterator[RenderableType]:
    yield Text(gate.summary, "bold red" if gate.regressions else "bold green")
    yield from (_item(f"{each.row}: {each.sentence}") for each in gate.regressions)
