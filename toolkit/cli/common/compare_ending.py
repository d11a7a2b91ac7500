"""How `wtk compare` ends: the printout, the page and the exit status."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.cli.common import console
from toolkit.errors import BadInput, CheckFailed, Unavailable

if TYPE_CHECKING:
    from toolkit.compare.rows import Request
    from toolkit.records.schema import Report
    from toolkit.report.document import Document


def finish(report: "Report", request: "Request", path: Path, json: bool) -> int:
    from toolkit.analysis import cost, fleet
    from toolkit.report import comparison, terminal

    parts = {part.environment.gpu_type or "": part for part in fleet.split(report)}
    purchase, warnings = cost.advice(parts), fleet.losses(report)
    page = _write_page(comparison.document(parts, purchase, warnings), path)
    for warning in warnings:
        console.log.warning("%s", warning)
    if json:
        print(report.model_dump_json())
    else:
        console.show(terminal.render(comparison.document(parts, purchase, warnings, brief=len(parts) > 1)))
        if (chosen := report.recommended) and not report.machines:
            console.show(f"toolkit.load runs {chosen.name} when this report is in the package.")
        console.show((f"Page: {page}\n" if page else "") + f"Raw samples: {path}")
    if not report.complete:
        console.log.info("Interrupted; the finished configurations are saved.")
        return console.INTERRUPTED
    # In a fleet, one type inside the budgets is an answer; a lost row or type is a failure.
    if warnings or any(row.status == "failed" for row in report.rows):
        return CheckFailed.exit_status
    return min(_status(part, request) for part in parts.values())


def _write_page(document: "Document", beside: Path) -> Path | None:
    from toolkit.report.writing import PAGE, write_view

    path = beside.with_name(PAGE)
    try:
        write_view(path, "html", document)
    except BadInput:
        command = shlex.join(["wtk", "report", str(beside), "-o", "NAME.html"])
        console.log.warning("wtk did not make %s, so it wrote no page. Write one: %s", path, command)
        return None
    return path


def _status(report: "Report", request: "Request") -> int:
    from toolkit.analysis.budgets import has_budgets
    from toolkit.analysis.verdict import is_verified

    measured = [row for row in report.rows if row.status == "ok"]
    all_wrong = not report.verdict.fastest and any(map(is_verified, measured))
    over_budget = not report.verdict.recommended and (
        report.verdict.nearest_miss or request.min_matched or request.arrivals or has_budgets(request.budgets)
    )
    if all_wrong or (measured and over_budget):
        return CheckFailed.exit_status
    absent = set(request.backends) - {row.backend for row in measured}
    return Unavailable.exit_status if absent or not measured else 0
