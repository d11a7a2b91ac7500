"""What `wtk compare` shows after each row, and how it ends: the printout, the page and the exit status."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.cli.common import console
from toolkit.errors import BadInput, CheckFailed, Unavailable

if TYPE_CHECKING:
    from toolkit.compare.rows import Request
    from toolkit.records.schema import Report
    from toolkit.report.document import Document


def follow(saving: "Iterable[Report]", path: Path) -> "Report":
    """The last report, after Ctrl-C too. A new provisional verdict is shown, and gets its page."""
    report, provisional = None, None
    try:
        for done, report in enumerate(saving):
            is_new = report.verdict.provisional not in (None, provisional) and not report.machines
            if is_new and not report.complete:
                console.log.info("%s", report.verdict.caveats[0])
                provisional = report.verdict.provisional
            # Drawing takes seconds, in which nothing may be timed here. A cluster measures on meanwhile.
            if not report.complete and (is_new or not done or report.machines):
                with suppress(BadInput):  # the end says so, once
                    _write_page(report, path)
    except KeyboardInterrupt:
        if report is None:
            raise
    assert report
    return report


def _parts(report: "Report") -> "dict[str, Report]":
    from toolkit.analysis import fleet

    return {part.environment.gpu_type or "": part for part in fleet.split(report)}


def _document(report: "Report") -> "Document":
    from toolkit.analysis import cost, fleet
    from toolkit.report import comparison

    return comparison.document(parts := _parts(report), cost.advice(parts), fleet.losses(report))


def finish(report: "Report", request: "Request", path: Path, json: bool) -> int:
    from toolkit.analysis import cost, fleet
    from toolkit.report import comparison, terminal, time_spent
    from toolkit.report.writing import PAGE

    warnings, page = fleet.losses(report), None
    try:
        page = _write_page(report, path)
    except BadInput:
        command, foreign = shlex.join(["wtk", "report", str(path), "-o", "NAME.html"]), path.with_name(PAGE)
        console.log.warning("wtk did not make %s, so it wrote no page. Write one: %s", foreign, command)
    for warning in warnings:
        console.log.warning("%s", warning)
    if json:
        print(report.model_dump_json())
    else:
        remarks = [time_spent.summary(report)] if report.steps and not report.machines else []
        remarks += [f"Page: {page}"] * bool(page) + [f"Raw samples: {path}"]
        if (chosen := report.recommended) and not report.machines:
            remarks.append(f"toolkit.load runs {chosen.name} when this report is in the package.")
        parts = _parts(report)
        console.show(
            terminal.render(comparison.for_terminal(parts, cost.advice(parts), warnings, None, remarks))
        )
    if not report.complete:
        advice = "" if report.machines else "Add --resume to go on from them."
        console.log.info("Interrupted; the finished configurations are saved. %s", advice)
        return console.INTERRUPTED
    # In a fleet, one type inside the budgets is an answer; a lost row or type is a failure.
    if warnings or any(row.status == "failed" for row in report.rows):
        return CheckFailed.exit_status
    return min(_status(part, request) for part in _parts(report).values())


def _write_page(report: "Report", beside: Path) -> Path:
    from toolkit.report.writing import PAGE, write_view

    write_view(page := beside.with_name(PAGE), "html", _document(report))
    return page


def _status(report: "Report", request: "Request") -> int:
    from toolkit.analysis.budgets import has_budgets
    from toolkit.analysis.verdict import is_verified, scores_nothing

    measured = [row for row in report.rows if row.status == "ok"]
    all_wrong = not report.verdict.fastest and any(map(is_verified, measured))
    over_budget = not report.verdict.recommended and (
        report.verdict.nearest_miss or request.min_matched or request.arrivals or has_budgets(request.budgets)
    )
    if all_wrong or scores_nothing(report.measured) or (measured and over_budget):
        return CheckFailed.exit_status
    absent = set(request.backends) - {row.backend for row in measured}
    is_engine_skipped = any(row.engine and row.status == "skipped" for row in report.rows)
    return Unavailable.exit_status if absent or is_engine_skipped or not measured else 0
