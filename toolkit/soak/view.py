"""A soak's tables."""

import numpy as np

from toolkit.package.batches import format_batches
from toolkit.records import formatting
from toolkit.records.formatting import NONE, clock, number
from toolkit.report.document import Chart, Document, Table, of_study
from toolkit.soak.schema import Soak, series, typical

_PERIODS = 10
_COLUMNS = {
    "Clock, MHz": ("clock_mhz", ",.0f"),
    "\u00b0C": ("temperature_c", ".0f"),
    "Watts": ("power_w", ".0f"),
    "GPU MB": ("gpu_memory_mb", ",.0f"),
    "Others on GPU": ("other_processes", ".0f"),
    "Host MB": ("host_memory_mb", ",.0f"),
    "Other CPU": ("other_cores", ".1f"),
}


def document(soak: Soak) -> Document:
    def charts() -> list[Chart]:
        from toolkit.report.plotting import chart
        from toolkit.soak.chart import timeline

        note = "Red marks a drop, and the dashed line --max-drop. A reading that cannot be taken is left out."
        return [chart("Throughput, and the machine beside it", note, timeline, soak)] if soak.samples else []

    title = f"Soak of {formatting.heading(soak)}, {soak.row.backend} {soak.row.precision}"
    remarks = list(soak.notes)
    if soak.row.device == "cuda" and soak.samples and np.isnan(series(soak.samples, "clock_mhz")).all():
        remarks.append("NVML gave no readings here, so no drop can be tied to the GPU's state.")
    return of_study(soak, title, [_periods(soak), _drops(soak), _idle(soak)], remarks, charts)


def _periods(soak: Soak) -> Table:
    read = {
        name: each for name, each in _COLUMNS.items() if not np.isnan(series(soak.samples, each[0])).all()
    }
    rows = []
    for places in filter(len, np.array_split(np.arange(len(soak.samples)), _PERIODS)):
        part = soak.samples[places[0] : places[-1] + 1]
        medians = ((typical(series(part, reading)), form) for reading, form in read.values())
        rows.append(
            [
                clock(part[0].at_s),
                number(series(part, "images").sum() / series(part, "seconds").sum()),
                number(series(part, "slowest_ms").max()),
                *(NONE if np.isnan(value) else format(value, form) for value, form in medians),
            ]
        )
    note = f"{sum(sample.images for sample in soak.samples):,} images, in batches of "
    note += f"{format_batches(soak.batches)} without a pause. Readings are medians; other CPU is in cores."
    return Table("Over time", ["From", "Images/s", "Slowest, ms", *read], rows, note)


def _drops(soak: Soak) -> Table:
    rows = [
        [
            clock(drop.began_s),
            drop.kind,
            number(drop.lowest),
            f"{drop.share:.0%}",
            "never" if drop.ended_s is None else clock(drop.ended_s),
            ", ".join(drop.causes) or "nothing measured",
        ]
        for drop in soak.drops
    ]
    headers = ["Began", "Kind", "Lowest, images/s", "Lost", "Recovered", "Tied to"]
    return Table("Drops", headers, rows if len(rows) > 1 else [])


def _idle(soak: Soak) -> Table:
    rows = [
        [
            f"{each.gap_s:g} s" if each.gap_s else "none",
            str(len(each.calls_ms)),
            number(float(np.median(each.calls_ms))),
            number(max(each.calls_ms)),
            *[f"{each.clock_mhz:,.0f}" if each.clock_mhz else NONE] * (soak.row.device == "cuda"),
        ]
        for each in soak.idle
        if each.calls_ms
    ]
    headers = ["Pause", "Calls", "Median, ms", "Slowest, ms", *["Clock, MHz"] * (soak.row.device == "cuda")]
    return Table(f"The first call after a pause, at batch {min(soak.batches, default=1)}", headers, rows)
