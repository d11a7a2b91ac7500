"""Reports as CSV: a line for each report, row and batch size."""

import csv
import io
from collections.abc import Iterator

from toolkit.analysis.cost import per_million
from toolkit.analysis.loads import deciding
from toolkit.analysis.stalls import worst_sizes
from toolkit.errors import printable
from toolkit.package.sizes import format_sizes
from toolkit.records import formatting
from toolkit.records.schema import Report, Row
from toolkit.report.document import Document

COLUMNS = (
    *("report", "model", "backend", "precision", "mode", "device", "status", "batch", "recommended"),
    *("samples", "p50_ms", "p99_ms", "images_per_s", "gpu_only_ms", "slowest_first_call_ms"),
    *("rotation_mean_ms", "traffic_mean_ms", "traffic_p99_ms", "restart_s", "empty_caches_s"),
    *("gpu_memory_mb", "matched", "map", "reason", "dollars_per_million"),
    *("load_rate", "load_p99_ms", "only_size", "stream_images_per_s", "engine"),
    *("cameras", "dollars_per_camera_month"),
)
MARK = ",".join(COLUMNS[:9])


def render(document: Document) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for label, report in document.reports.items():
        for row in report.rows:
            for line in _lines(report, row):
                writer.writerow({name: _inert(value) for name, value in {"report": label, **line}.items()})
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def _lines(report: Report, row: Row) -> Iterator[dict[str, object]]:
    verdict, replay = report.verdict, row.replay
    load = deciding(row.load, report.settings.budgets.p99_ms) if row.load else None
    common = {
        "load_rate": load and load.rate,
        "load_p99_ms": load and load.p99_ms,
        "cameras": load and load.cameras and load.cameras.count,
        "dollars_per_camera_month": row.dollars_per_camera_month,
        "only_size": row.only_size and format_sizes([row.only_size]),
        "stream_images_per_s": row.stream_images_per_s,
        "model": formatting.subject(report),
        **dict(row.key),
        "status": row.status,
        "rotation_mean_ms": row.rotation and row.rotation.mean_ms,
        "traffic_mean_ms": replay and replay.mean_ms,
        "traffic_p99_ms": replay.p99_ms if replay and replay.p99_interval_ms else None,
        "restart_s": row.cold and row.cold.ready_s,
        "empty_caches_s": row.first_start and row.first_start.ready_s,
        "gpu_memory_mb": row.gpu_memory and row.gpu_memory.peak_mb,
        "matched": row.known_accuracy and row.known_accuracy.matched,
        "map": row.known_accuracy and row.known_accuracy.map,
        "reason": next((loser.reason for loser in verdict.losers if loser.row == row.key), row.reason),
    }
    if not row.batches:
        yield common
    for times, (worst, _) in zip(row.batches, worst_sizes(row), strict=True):
        yield {
            **common,
            "batch": times.batch,
            "recommended": "yes" if (row.key, times.batch) == (verdict.recommended, verdict.batch) else "no",
            "samples": len(times.samples_ms),
            "p50_ms": times.p50_ms,
            "p99_ms": times.p99_ms if times.p99_interval_ms else None,
            "images_per_s": times.images_per_s,
            "dollars_per_million": per_million(report, times.images_per_s),
            "gpu_only_ms": times.device_p50_ms,
            "slowest_first_call_ms": max(worst.first_calls_ms),
        }
