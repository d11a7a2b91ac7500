"""Opening a saved report."""

from pathlib import Path

from toolkit.analysis import fleet
from toolkit.analysis.assessment import assess
from toolkit.errors import BadInput
from toolkit.package.folder import REPORT, parse_own_json, read_own_json
from toolkit.records.schema import FORMAT, Report, Row

MAX_MEGABYTES = 512
_KNOWN = "a report.json that wtk compare wrote, or a soak.json, pipeline.json or doctor.json"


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


def _is_whole(row: Row, report: Report) -> bool:
    sizes = report.settings.batches
    if not (row.cold and row.rotation and sizes and tuple(times.batch for times in row.batches) == sizes):
        return False
    series = [row.rotation.samples_ms, *([row.replay.samples_ms] if row.replay else [])]
    series += [
        each for times in row.batches for each in (times.samples_ms, times.first_calls_ms, (times.p50_ms,))
    ]
    positive = all(each and all(0 < sample < 1e12 for sample in each) for each in series)
    return (
        positive
        and len(row.rotation.samples_ms) % len(sizes) == 0
        and row.precision in report.settings.floors
    )
