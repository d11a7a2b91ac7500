"""Deriving a report's verdict and findings from its samples."""

from collections.abc import Sequence

from toolkit.accuracy.matching import floors
from toolkit.manifest import Precision
from toolkit.report.findings import find
from toolkit.report.schema import Budgets, Report, Verdict
from toolkit.report.verdict import decide


def assess(report: Report) -> Report:
    verdict, earlier = decide(report.rows, report.settings), report.verdict
    if not report.complete:
        # Half a comparison must not change what `toolkit.load` runs.
        verdict = Verdict(
            fastest=verdict.fastest,
            ties=verdict.ties,
            ranking=earlier.ranking,
            recommended=earlier.recommended,
            max_batch=earlier.max_batch,
            reason="The run was interrupted, so it makes no new recommendation.",
        )
    return report.model_copy(update={"verdict": verdict, "findings": tuple(find(report))})


def rejudge(
    report: Report, budgets: Budgets, min_matched: float | None, max_map_drop: float | None
) -> Report:
    """By these limits where they are given, and by the report's own where not."""
    settings = report.settings
    changes: dict = {"budgets": settings.budgets.model_copy(update=budgets.model_dump(exclude_none=True))}
    if min_matched is not None:
        changes["floors"] = floors(min_matched)
    if max_map_drop is not None:
        changes["max_map_drop"] = max_map_drop
    changed = settings.model_copy(update=changes)
    return report if changed == settings else assess(report.model_copy(update={"settings": changed}))


def narrow(report: Report, batches: Sequence[int], precisions: Sequence[Precision]) -> Report:
    """With a verdict among these sizes and precisions alone. An empty list means all."""
    rows = tuple(row for row in report.rows if not precisions or row.precision in precisions)
    if not batches and rows == report.rows:
        return report
    settings = report.settings.model_copy(update={"eligible": tuple(batches)})
    return assess(report.model_copy(update={"rows": rows, "settings": settings}))
