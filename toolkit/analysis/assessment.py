"""Deriving a report's verdict and findings from its samples."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.accuracy.matching import floors
from toolkit.analysis import fleet
from toolkit.analysis.cost import with_camera_costs
from toolkit.analysis.findings import find
from toolkit.analysis.verdict import decide
from toolkit.package.literals import Precision
from toolkit.records.reader import read_report
from toolkit.records.schema import Budgets, Report, Verdict


def assess(report: Report) -> Report:
    verdict, earlier = decide(report.rows, report.settings), report.verdict
    if fixed := report.model.fixed_batch:
        caveat = f"The model's ONNX file has a fixed batch size, so only batch {fixed} was measured."
        verdict = verdict.model_copy(update={"caveats": (*verdict.caveats, caveat)})
    if not report.complete:
        # Half a comparison must not change what `toolkit.load` runs.
        verdict = Verdict(
            fastest=verdict.fastest,
            ties=verdict.ties,
            ranking=earlier.ranking,
            recommended=earlier.recommended,
            max_batch=earlier.max_batch,
            provisional=verdict.recommended,
            reason="The run is still going or was interrupted, so it makes no new recommendation.",
            caveats=(f"Provisional verdict: {verdict.reason.removeprefix('Deploy ')}",)
            * bool(verdict.recommended),
        )
    return with_camera_costs(report.model_copy(update={"verdict": verdict, "findings": tuple(find(report))}))


def rejudge(
    report: Report,
    budgets: Budgets,
    min_matched: float | None,
    max_map_drop: float | None,
    batches: Sequence[int] = (),
    precisions: Sequence[Precision] = (),
    on_traffic: bool = True,
) -> Report:
    """By these limits, sizes and precisions where they are given, and by the report's own where not."""
    settings = report.settings
    changes = {
        "budgets": settings.budgets.model_copy(update=budgets.model_dump(exclude_none=True)),
        "floors": settings.floors
        if min_matched is None
        else floors(min_matched, settings.floors, report.model.head),
        "max_map_drop": settings.max_map_drop if max_map_drop is None else max_map_drop,
        "eligible": tuple(batches),
        "traffic": settings.traffic if on_traffic else None,
    }
    rows = tuple(row for row in report.rows if not precisions or row.precision in precisions)
    changed = report.model_copy(update={"rows": rows, "settings": settings.model_copy(update=changes)})
    return report if changed == report else assess(changed)


def open_report(path: Path) -> Report:
    """A saved report, with its verdict and findings derived again from the samples."""
    return reassess(read_report(path))


def reassess(report: Report) -> Report:
    parts = [assess(part) for part in fleet.split(report)]
    return fleet.merge(parts, fleet.failures(report), report.complete) if report.machines else parts[0]


def outdated(report: Report) -> Report:
    """Its measurements, without the advice that they gave about graphs which have been replaced."""
    reason = "The package was exported again after this was measured, so nothing is recommended. "
    verdict = Verdict(reason=f"{reason}Run wtk compare again.")
    return report.model_copy(update={"verdict": verdict, "findings": (), "purchase": None})
