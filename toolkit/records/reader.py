"""Opening a saved report."""

from toolkit.records.schema import Report, Row

MAX_MEGABYTES = 512
_KNOWN = "a report.json that wtk compare wrote, or a soak.json, pipeline.json or doctor.json"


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
