"""Reading and saving report.json."""

from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit.errors import BadInput
from toolkit.package.folder import REPORT, Package
from toolkit.package.formats import parse_own_json, read_own_json, require_readable
from toolkit.records.candidates import Contest
from toolkit.records.schema import Report, Row, Study
from toolkit.system.files import refuse_overwrite, write_atomic

MAX_MEGABYTES = 512
_KNOWN = "a report.json that wtk compare wrote, or a soak.json, pipeline.json or doctor.json"


def read_report(path: Path) -> Report:
    """From a file or the folder that holds it, with the verdict and the findings as they were saved."""
    return report_of(*read_saved(path))


def read_saved(path: Path) -> tuple[Path, dict[str, Any]]:
    """The file that `path` names, and its JSON, which is empty unless wtk wrote it."""
    path = path / REPORT if path.is_dir() else path
    if not path.exists():
        raise BadInput(f"{path} does not exist. Name {_KNOWN}.")
    if path.stat().st_size > MAX_MEGABYTES << 20:
        raise BadInput(f"{path} is over the limit of {MAX_MEGABYTES} MB. Name a report.json of wtk compare.")
    return path, read_own_json(path) or {}


def report_of(path: Path, content: dict[str, Any]) -> Report:
    require_readable(path, "report", content.get("format", 1))
    if content.get("kind") == "candidates":
        raise BadInput(f"{path} has several candidates. Name the report of one, in its own folder.")
    if "rows" not in content:
        raise BadInput(f"{path} is not a report, or is cut short. Name {_KNOWN}.")
    remedy = "Copy it again, or run wtk compare again."
    report = parse_own_json(path, content, "report", Report, remedy)
    _refuse_damage(path, report, remedy)
    return report


def contest_of(path: Path, content: dict[str, Any]) -> Contest:
    remedy = "Copy it again, or run wtk compare again."
    contest = parse_own_json(path, content, "report", Contest, remedy)
    for report in (each.report for each in contest.candidates if each.report):
        _refuse_damage(path, report, remedy)
    return contest


def _refuse_damage(path: Path, report: Report, remedy: str) -> None:
    if broken := next((row for row in report.measured if not _is_whole(row, report)), None):
        raise BadInput(f"{path} is damaged: the samples of {broken.name} are incomplete. {remedy}")


def earlier_report(path: Path, package: Package) -> Report | None:
    """The report that a new run replaces, if it is readable and about the same graphs."""
    with suppress(BadInput):
        if (report := read_report(path)).model.onnx_sha256 == package.manifest.onnx_sha256:
            return report
    return None


def refuse_foreign_report(path: Path) -> None:
    refuse_overwrite(path, read_own_json, "give -o another folder")


def save(path: Path, record: Report | Study | Contest) -> None:
    write_atomic(path, record.model_dump_json().encode())


def _is_whole(row: Row, report: Report) -> bool:
    sizes = report.settings.batches
    if row.partial:
        sizes = tuple(size for size in sizes if any(times.batch == size for times in row.batches))
    lists = [row.batches, *(each.batches for each in row.sizes)]
    if not (
        row.cold and row.rotation and sizes and all(tuple(t.batch for t in each) == sizes for each in lists)
    ):
        return False
    series = [
        row.rotation.samples_ms,
        (row.rotation.mean_ms,),
        *([row.replay.samples_ms] if row.replay else []),
    ]
    series += [
        each for times in chain(*lists) for each in (times.samples_ms, times.first_calls_ms, (times.p50_ms,))
    ]
    positive = all(each and all(0 < sample < 1e12 for sample in each) for each in series)
    return (
        positive
        and len(row.rotation.samples_ms) % len(sizes) == 0
        and row.precision in report.settings.floors
    )
