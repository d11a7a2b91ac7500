"""A comparison on one screen of a terminal. The page has the rest."""

from collections.abc import Sequence
from dataclasses import replace

from toolkit.analysis.budgets import OperatingPoint, best_option
from toolkit.analysis.stalls import slowest_first_calls
from toolkit.records.formatting import NONE, counted, marked, number
from toolkit.records.schema import Finding, Report, Row, Settings
from toolkit.records.statistics import P99_SAMPLES
from toolkit.report import camera_table
from toolkit.report.document import Marked, Statement, Table
from toolkit.report.tables import agreement_cells, limits_of_map

_MOST_FINDINGS = 5
OF_ACCURACY = "engine", "shrunk", "canvas", "class"  # whose evidence and remedy cannot wait for the page


def tables(report: Report) -> list[Table]:
    """Of the cameras, only the best configuration's trials."""
    best = report.model_copy(update={"rows": (report.best,) if report.best else ()})
    cameras = camera_table.table(best)
    return [table(report), *([replace(cameras, note="")] if cameras and cameras.rows else [])]


def table(report: Report) -> Table:
    settings, has_stream = report.settings, any(row.stream_images_per_s for row in report.measured)
    rows = [
        [marked(row), number(row.batches[0].p50_ms), *_at_its_best(row, report)]
        + [number(row.stream_images_per_s)] * has_stream
        + [_slowest_first_call(row), number(row.cold.ready_s if row.cold else None)]
        + agreement_cells(row, report)
        for row in report.measured
    ]
    headers = [
        "Configuration",
        f"Batch {settings.batches[0]}\np50 ms",
        "Best\nbatch",
        "p99\nms",
        "Images\n/s",
    ]
    headers += ["Stream\n/s"] * has_stream + ["First\ncall ms", "Restart\ns", "Matched"]
    note = _where_measured(settings)
    if any(_lacks_load(row, settings) for row in report.measured):
        note += " Not every row is put under load."
    note += " First call is the worst, and ! marks a stall."
    whole = (row for row in report.measured if not (row.partial or _lacks_load(row, settings)))
    if not all(_has_p99(best_option(row, settings)) for row in whole):
        note += f" A p99 needs {P99_SAMPLES} samples."
    if any(row.partial for row in report.measured):
        is_change = report.inputs.annotated and any(row.only_size for row in report.measured)
        note += f" * Measured briefly, for comparison{'; its mAP is the change' * bool(is_change)}."
    inputs = report.inputs
    note += f" Matched is against {inputs.reference}"
    note += "." if inputs.reference_map is None else f", whose mAP is {inputs.reference_map:.2f}."
    note += limits_of_map(inputs)
    chosen = report.recommended.name if report.recommended else None
    return Table("", [*headers, *["mAP"] * bool(inputs.annotated)], rows, note, chosen=chosen)


def _where_measured(settings: Settings) -> str:
    if settings.arrivals and settings.arrivals.rate:
        return "p99 is under load, and images/s is of warm calls."
    if settings.arrivals:
        return "p99 and images/s are under load."
    return f"p99 and images/s are {'on the traffic' if settings.traffic else 'at the best batch size'}."


def _lacks_load(row: Row, settings: Settings) -> bool:
    return settings.arrivals is not None and not row.load


def _has_p99(option: OperatingPoint) -> bool:
    return bool((option.load or option.timing).p99_interval_ms)


def _at_its_best(row: Row, report: Report) -> list[str | Marked]:
    option, arrivals = best_option(row, report.settings), report.settings.arrivals
    if _lacks_load(row, report.settings):  # its warm figures would pass for those under load
        is_rate_given = arrivals and arrivals.rate
        return [str(option.batch), NONE, number(option.images_per_s) if is_rate_given else NONE]
    tail = number(option.tail_ms) if _has_p99(option) else NONE
    is_over = any(each.budget in ("p99", "rate") for each in option.breaches)
    return [str(option.batch), Marked(tail, "bad" if is_over else ""), number(option.images_per_s)]


def _slowest_first_call(row: Row) -> Marked:
    worst = max(slowest_first_calls(row), key=lambda call: (call.stalls, call.ms))
    return Marked(f"{number(worst.ms)}!", "bad") if worst.stalls else Marked(f"{number(worst.ms)} ", "")


def findings(found: Sequence[Finding]) -> list[Statement]:
    shown = [
        Statement(
            f"Finding: {each.title}",
            "warn",
            [f"{each.evidence[0].removesuffix('.')}. {each.remedy}"] * (each.kind in OF_ACCURACY),
        )
        for each in found[:_MOST_FINDINGS]
    ]
    more = len(found) - len(shown)
    return [*shown, *[Statement(f"The page has {counted(more, 'further finding')}.")] * bool(more)]
