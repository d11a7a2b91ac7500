"""The document for one comparison, or for several side by side."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from toolkit.analysis.gate import Gate
from toolkit.package.batches import format_batches
from toolkit.records.formatting import device, heading, machine_facts, names, number, subject
from toolkit.records.narrowing import alike
from toolkit.records.schema import Report, Row
from toolkit.report import breakdown, summary, tables, time_spent
from toolkit.report.document import Chart, Document, Statement, Tone

_TONES: dict[str, Tone] = {"Failed": "bad", "Cut short": ""}


def label(reports: Sequence[Report], files: Sequence[Path]) -> dict[str, Report]:
    """Reports by their device, with the file where that does not tell them apart."""
    devices = [each.environment.gpu_type or device(each).removeprefix("the ") for each in reports]
    counts, whole = Counter(devices), [file.absolute().parts for file in files]
    # These go into files that are passed on, so they have no more of a path than tells them apart.
    depth = next(at for at in count(1) if len({parts[-at:] for parts in whole}) == len(set(whole)))
    shown = [Path(*parts[-depth:]) for parts in whole]
    return {
        name if counts[name] == 1 else f"{file}: {name}": report
        for name, file, report in zip(devices, shown, reports, strict=True)
    }


def document(
    reports: Mapping[str, Report],
    purchase: str | None,
    warnings: Sequence[str],
    gates: Mapping[str, Gate] | None = None,
) -> Document:
    """`gates` has the labels of `reports`."""
    parts = [
        whole(_title(name, reports), [*_gate((gates or {}).get(name)), _verdict(report)], report)
        for name, report in reports.items()
    ]
    return _around(parts, reports, purchase, warnings)


def for_terminal(
    reports: Mapping[str, Report],
    purchase: str | None,
    warnings: Sequence[str],
    gates: Mapping[str, Gate] | None = None,
    remarks: Sequence[str] = (),
) -> Document:
    """Of several reports, or against a baseline, only each verdict and its failures."""
    parts = []
    for name, report in reports.items():
        verdict = [*_gate((gates or {}).get(name)), _verdict(report)]
        notes = [each for each in _notes(report) if each.tone]
        if len(reports) > 1 or gates:
            parts.append(
                Document(_title(name, reports), verdict, notes=[each for each in notes if each.tone == "bad"])
            )
        else:
            notes = [*summary.findings(report.findings), *notes, *map(Statement, remarks)]
            parts.append(Document(heading(report), verdict, summary.tables(report), notes=notes))
    around = _around(parts, reports, purchase, warnings)
    return replace(around, notes=list(map(Statement, remarks))) if len(reports) > 1 else around


def _title(name: str, reports: Mapping[str, Report]) -> str:
    return f"{subject(reports[name])}, {name}" if len(reports) > 1 else heading(reports[name])


def _around(
    parts: Sequence[Document], reports: Mapping[str, Report], purchase: str | None, warnings: Sequence[str]
) -> Document:
    several = len(reports) > 1
    lead = [*([Statement(purchase, "good")] if purchase else ()), *map(_warning, warnings)]
    side_by_side = tables.side_by_side(reports) if several else ()
    return Document("Side by side" * several, lead, side_by_side, parts=parts, reports=reports)


def whole(title: str, lead: Sequence[Statement], report: Report) -> Document:
    rejected = [f"{each.row.name}: {each.reason}" for each in report.verdict.losers]
    reasons = [
        *_fastest(report),
        *[Statement("Why the others lose", lines=rejected, folded=True)] * bool(rejected),
    ]
    modes: dict[str, dict[str, str]] = {}
    for row in report.rows:
        if row.runs:
            modes.setdefault(row.backend, {})[row.engine or row.mode] = (
                f"{row.engine or row.mode} is {row.runs}"
            )
    spent = [time_spent.table(report)] if report.steps else []
    return Document(
        title,
        [*lead, *reasons],
        [*tables.of_report(report), *breakdown.tables(report), *spent] if report.measured else (),
        functools.partial(_charts, report) if report.measured else tuple,
        report.pictures,
        report.findings,
        _notes(report),
        legend=[f"{backend}: {'; '.join(each.values())}" for backend, each in modes.items()],
        environment={
            "Measured": report.created + _method(report),
            **machine_facts(report.environment),
            "Inputs": f"{report.inputs.count} images, SHA-256 {report.inputs.sha256[:16]}",
            **{
                f"{name} graph": f"SHA-256 {digest[:16]}" for name, digest in report.model.onnx_sha256.items()
            },
        },
        command=report.command,
    )


def _method(report: Report) -> str:
    protocol = report.settings.protocol
    return f", with --{protocol}" if protocol == "quick" or (protocol == "thorough" and report.steps) else ""


def _charts(report: Report) -> list[Chart]:
    from toolkit.report import breakdown_charts, charts

    return [*charts.of_report(report), *breakdown_charts.of_report(report)]


def _warning(text: str) -> Statement:
    return Statement(f"Warning: {text}", "warn", logged=True)


def _gate(gate: Gate | None) -> list[Statement]:
    if gate is None:
        return []
    lines = [f"{each.row}: {each.sentence}" for each in gate.regressions]
    return [Statement(gate.summary, "bad" if lines else "good", lines), *map(_warning, gate.warnings)]


def _verdict(report: Report) -> Statement:
    tone: Tone = "good" if report.recommended else "bad" if report.verdict.nearest_miss else "warn"
    return Statement(report.verdict.reason, tone, report.verdict.caveats)


def _fastest(report: Report) -> Iterator[Statement]:
    verdict, sizes = report.verdict, format_batches(report.settings.batches)
    if best := report.row(verdict.fastest):
        first, mean_ms = report.measured[0], best.mixed.mean_ms
        mean = f"a mean of {number(mean_ms)} ms a call"
        line = f"Fastest correct configuration: {best.name}, {mean} at batch {sizes}"
        if first is not best and first.key not in verdict.ties:
            slower, faster = (row.mixed.mean_ms for row in alike(first, best))
            line += f", {slower / faster:.1f} times as fast as {first.name}" * (slower > faster)
        tie = f"It is a tie with {names(verdict.ties)}: the difference is within noise."
        yield Statement(f"{line}.", lines=[tie] * bool(verdict.ties))


def _notes(report: Report) -> list[Statement]:
    """What was skipped, failed, was cut short or has a note, grouped by the reason."""
    grouped: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        if row.status != "ok":
            grouped.setdefault((row.status.capitalize(), row.reason or ""), []).append(row)
        if row.cut_short:
            cause = (
                f"where {row.beaten_by.name} is clearly faster"
                if row.beaten_by
                else "since it cannot be recommended"
            )
            why = f"Few calls were timed at batch {format_batches(row.cut_short)}, {cause}."
            grouped.setdefault(("Cut short", f"{why} --thorough times them all."), []).append(row)
        for note in row.notes:
            grouped.setdefault(("Note", note), []).append(row)
    return [
        Statement(f"{kind}: {names(rows)}", _TONES.get(kind, "warn"), [text])
        for (kind, text), rows in grouped.items()
    ]
