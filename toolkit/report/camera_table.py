"""Each number of cameras that was tried."""

from toolkit.analysis.cameras import described
from toolkit.analysis.loads import MOST_DROPPED, holds
from toolkit.records.formatting import number
from toolkit.records.schema import Report
from toolkit.report.document import Marked, Table


def table(report: Report) -> Table | None:
    if not (clip := report.settings.arrivals and report.settings.arrivals.clip):
        return None
    rows: list[list[str | Marked]] = [
        [
            row.name,
            f"{cameras.count:,}",
            number(load.p50_ms),
            number(load.p99_ms),
            f"{cameras.dropped:.1%}",
            f"{cameras.least_share:.0%}",
            f"{cameras.cores_busy:.1f}",
            Marked("yes", "") if holds(load, report.settings.budgets.p99_ms) else Marked("no", "bad"),
        ]
        for row in report.measured
        for load in row.load
        if (cameras := load.cameras)
    ]
    headers = ["Configuration", "Cameras", "p50", "p99", "Dropped", "Least\nshare", "Cores\nbusy", "Holds"]
    note = f"Each camera plays {clip.name}, {described(clip)}, through watch. A number holds if under "
    note += f"{MOST_DROPPED:.0%} of frames are dropped, and the p99 is inside any budget. Least share is the "
    note += "results of the camera that got the fewest, over the mean."
    return Table("Cameras: ms from when a frame was due to its detections", headers, rows, note)
