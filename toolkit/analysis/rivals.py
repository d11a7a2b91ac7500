"""Making the reports of several candidates comparable: one set of budgets, and one kind of latency."""

import math
from collections.abc import Sequence

import numpy as np

from toolkit.analysis.assessment import assess
from toolkit.analysis.budgets import best_option, tail_ms
from toolkit.analysis.verdict import best_f1
from toolkit.errors import BadInput
from toolkit.records.candidates import Candidate, Entrant
from toolkit.records.formatting import device
from toolkit.records.schema import Budgets, Report, Row


def are_rivals(reports: Sequence[Report]) -> bool:
    """Whether they are of different models or tiles on one device, and not of one model on several."""
    graphs = [set(each.model.onnx_sha256.values()) for each in reports]
    are_different = any(not graphs[0] & each for each in graphs[1:])
    are_different |= len({each.settings.tiles for each in reports}) > 1
    return are_different and len(set(map(device, reports))) == 1


def as_candidates(entrants: Sequence[Entrant]) -> tuple[list[Candidate], list[str]]:
    """With what had to be done to compare them, in sentences."""
    reports = [each.report for each in entrants if each.report]
    if len(devices := set(map(device, reports))) > 1:
        raise BadInput(
            f"These candidates ran on {' and '.join(sorted(devices))}. Give reports from one device."
        )
    common, remarks = dict[str, object](), []
    if len({each.settings.budgets for each in reports}) > 1:
        common["budgets"] = _strictest([each.settings.budgets for each in reports])
        remarks.append("The reports have different budgets, so each is held to the strictest.")
    if len({(each.settings.traffic, each.settings.arrivals) for each in reports}) > 1:
        common |= {"traffic": None, "arrivals": None}
        remarks.append("The reports have different traffic or rates, so they are judged on plain calls.")
    if len({each.settings.tiles is None for each in reports}) > 1:
        remarks.append("Only the times of runs with --tile include decoding a file and resizing it.")
    free = [each for each in reports if not each.model.fixed_batch] or reports
    batch = max((each.settings.batches[0] for each in free), default=1)
    if others := [
        each.name for each in entrants if each.report and batch not in each.report.settings.batches
    ]:
        remarks.append(
            f"For {', '.join(others)}, the latency is that of as many calls as {batch} images take."
        )
    judged = (
        each.model_copy(update={"report": _with_settings(each.report, common)})
        if each.report and common
        else each
        for each in entrants
    )
    return [_with_figures(each, batch) for each in judged], remarks


def _strictest(budgets: Sequence[Budgets]) -> Budgets:
    stated = {
        name: [value for each in budgets if (value := getattr(each, name))] for name in Budgets.model_fields
    }
    return Budgets(
        **{name: (max if name == "min_map" else min)(each, default=None) for name, each in stated.items()}
    )


def _with_settings(report: Report, changes: dict[str, object]) -> Report:
    return assess(report.model_copy(update={"settings": report.settings.model_copy(update=changes)}))


def _with_figures(entrant: Entrant, batch: int) -> Candidate:
    known = {name: getattr(entrant, name) for name in Entrant.model_fields}
    if (report := entrant.report) is None:
        return Candidate(**known)
    known["size"] = next(iter(report.model.sizes), None)
    known["tile"] = (tiles := report.settings.tiles) and tiles.size
    if (row := report.best) is None:
        reasons = (each.reason for each in report.rows if each.status == "failed" or not report.complete)
        return Candidate(**known | {"failure": next(reasons, report.verdict.reason)})
    option, point = best_option(row, report.settings), best_f1(row)
    (p50_ms, p99_ms), where = _calls_ms(row, batch), "for a picture" if tiles else f"at batch {batch}"
    if option.load and not option.rates:  # with --rate max, each has a rate of its own
        p50_ms, p99_ms, where = option.load.p50_ms, option.load.p99_ms, "under load"
    elif option.sizes:
        p50_ms, p99_ms, where = float(np.median(option.timing.samples_ms)), option.tail_ms, option.where
    return Candidate(
        **known,
        configuration=row.name,
        map=row.known_accuracy.map if row.known_accuracy else None,
        p50_ms=p50_ms,
        p99_ms=p99_ms,
        measured=where,
        images_per_s=option.images_per_s,
        batch=tiles.batch if tiles else option.batch,
        threshold=point.threshold if point else None,
        is_eligible=report.recommended is not None,
    )


def _calls_ms(row: Row, images: int) -> tuple[float, float]:
    """The median and the p99 for so many images, in the batch size that is nearest."""
    times = min(row.batches, key=lambda each: abs(each.batch - images))
    calls = math.ceil(images / times.batch)
    return calls * times.p50_ms, calls * tail_ms(times)
