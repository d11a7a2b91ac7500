"""Deriving a report's verdict and findings from its samples."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.accuracy.matching import floors
from toolkit.analysis import fleet
from toolkit.analysis.findings import find
from toolkit.analysis.verdict import decide
from toolkit.errors import BadInput
from toolkit.package.folder import REPORT
from toolkit.package.formats import parse_own_json, read_own_json
from toolkit.package.literals import Precision
from toolkit.records.reader import _KNOWN, MAX_MEGABYTES, _is_whole
from toolkit.records.schema import FORMAT, Budgets, Report, Verdict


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
        "floors": settings.floors if min_matched is None else floors(min_matched),
        "max_map_drop": settings.max_map_drop if max_map_drop is None else max_map_drop,
        "eligible": tuple(batches),
        "traffic": settings.traffic if on_traffic else None,
    }
    rows = tuple(row for row in report.rows if not precisions or row.precision in precisions)
    changed = report.model_copy(update={"rows": rows, "settings": settings.model_copy(update=changes)})
    return report if changed == report else assess(changed)


def open_report(path: Path) -> Report:
    """From a file or the folder that holds it. The verdict and findings are derived afresh."""
    path = path / REPORT if path.is_dir() else path
    if not path.exists():
        raise BadInput(f"{path} does not exist. Name {_KNOWN}.")
    if path.stat().st_size > MAX_MEGABYTES << 20:
        raise BadInput(f"{path} is over the limit of {MAX_MEGABYTES} MB. Name a report.json of wtk compare.")
    content = read_own_json(path)
    if content is None or (content.get("format") == FORMAT and "rows" not in content):
        raise BadInput(f"{path} is not a report, or is cut short. Name {_KNOWN}.")
    remedy = "Copy it again, or run wtk compare again."
    report = parse_own_json(path, content, Report, FORMAT, remedy)
    if broken := next((row for row in report.measured if not _is_whole(row, report)), None):
        raise BadInput(f"{path} is damaged: the samples of {broken.name} are incomplete. {remedy}")
    parts = [assess(part) for part in fleet.split(report)]
    return fleet.merge(parts, fleet.failures(report), report.complete) if report.machines else parts[0]
