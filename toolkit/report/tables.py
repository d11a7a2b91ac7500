"""A comparison's figures as tables of text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from toolkit.analysis import loads
from toolkit.analysis.budgets import best_option
from toolkit.analysis.cost import row_cost
from toolkit.analysis.stalls import first_call, slowest_first_calls
from toolkit.analysis.verdict import inaccuracy, is_verified
from toolkit.deployment.traffic import describe_mix
from toolkit.package.batches import format_batches
from toolkit.package.sizes import format_sizes
from toolkit.records.formatting import NONE, dollars, marked, number, partial_note, phases, times
from toolkit.records.schema import BatchTimes, Clip, Inputs, Interval, Load, Replay, Report, Row
from toolkit.records.statistics import P99_SAMPLES
from toolkit.report import camera_table
from toolkit.report.document import Marked, Table
from toolkit.runtime.tasks import task_of

_NAME = "Configuration"


def of_report(report: Report) -> list[Table]:
    chosen = report.recommended.name if report.recommended else None
    makers = (
        _warm,
        _cold,
        _first_calls,
        _traffic,
        _load,
        camera_table.table,
        _best_sizes,
        _input_sizes,
        _accuracy,
        _steps,
    )
    return [replace(table, chosen=chosen) for make in makers if (table := make(report))]


def _p99(timing: BatchTimes | Replay | Load, otherwise: str = "too few") -> str:
    return number(timing.p99_ms) if timing.p99_interval_ms else otherwise


def _with_interval(value: float, interval: Interval) -> str:
    spread = 100 * max(value - interval[0], interval[1] - value) / value
    return f"{number(value)} {f'±{max(spread, 1):.0f}%':>4}"


def _restart(row: Row) -> str:
    return number(row.cold.ready_s if row.cold else None)


def _memory(row: Row) -> str:
    return f"{row.gpu_memory.peak_mb:,}" if row.gpu_memory else NONE


def agreement_cells(row: Row, report: Report) -> list[str | Marked]:
    """The share matched, and the mAP if there were annotations."""
    accuracy, share = row.known_accuracy, Marked("not verified", "warn")
    if accuracy and accuracy.matched is not None:
        share = Marked(f"{accuracy.matched:.1%}", "bad" if inaccuracy(row, report.settings) else "")
    score = NONE
    if accuracy and row.only_size:  # a mAP on some of the images would look like a gain or a loss
        score = NONE if accuracy.map_drop is None else f"{0 - accuracy.map_drop:+.2f}"
    elif accuracy and accuracy.map is not None:
        score = f"{accuracy.map:.2f}"
    return [share, *[score] * bool(report.inputs.annotated)]


def limits_of_map(inputs: Inputs) -> str:
    note = ""
    if inputs.crowds:
        note += (
            f" mAP leaves out {inputs.crowds:,} of the {inputs.objects:,} objects, which are marked iscrowd."
        )
    if inputs.map_limit:
        note += " The images are too crowded for COCO's limit, "
        note += f"so mAP counts up to {inputs.map_limit:,} boxes of a class in each."
    return note


def _agreement_note(report: Report) -> str:
    inputs = report.inputs
    task = task_of(report.model.head)
    what = task.name + f" above {report.settings.threshold:g}" * task.has_boxes
    kind = f" of {task.name}" * bool(task.field)
    score = "" if inputs.reference_map is None else f", whose mAP{kind} is {inputs.reference_map:.2f}"
    note = f"Matched: {what} on {inputs.count} images, against {inputs.reference}{score}."
    note += limits_of_map(inputs)
    note += partial_note(report)
    if any(row.only_size for row in report.measured):
        note += f" It was checked on the {max(inputs.size_mix)} images that go to that size"
        note += ", and its mAP is the change from the reference's on those." if inputs.annotated else "."
    return note


def _has_stream(report: Report) -> bool:
    return any(row.stream_images_per_s for row in report.measured)


def _streamed(row: Row, report: Report) -> list[str]:
    return [number(row.stream_images_per_s)] if _has_stream(report) else []


def _stream_note(report: Report) -> str:
    return f"Stream is detector.stream at batch {report.settings.max_batch}. " if _has_stream(report) else ""


def _warm(report: Report) -> Table:
    sizes, width = report.settings.batches, 3 if report.settings.device == "cuda" else 2
    shown, has_mix, rows = [0, -1][: len(sizes)], len(sizes) > 1, []
    for row in report.measured:
        cells: list[str | Marked] = [marked(row)]
        for each in (row.batches[index] for index in shown):
            p50 = _with_interval(each.p50_ms, each.p50_interval_ms)
            cells += (p50, _p99(each, NONE), number(each.device_p50_ms))[:width]
        cells += [_with_interval(row.mixed.mean_ms, row.mixed.mean_interval_ms)] * has_mix
        cells.append(number(best_option(row, report.settings).images_per_s))
        rows.append([*cells, *_streamed(row, report), *agreement_cells(row, report)])
    headers = [name for index in shown for name in (f"Batch {sizes[index]}\np50", "p99", "GPU\nonly")[:width]]
    headers += [
        *["Mixed\nsizes"] * has_mix,
        "Images\n/s",
        *["Stream\n/s"] * _has_stream(report),
        "Matched",
        *["mAP"] * bool(report.inputs.annotated),
    ]
    is_searched = report.settings.arrivals and not report.settings.arrivals.rate
    rate = "the highest rate that held" if is_searched else "the calls' best throughput"
    note = f"± is the 95% interval. Images/s is {rate}, as in the verdict. "
    note += _stream_note(report)
    note += f"Mixed sizes is the mean with batch sizes {format_batches(sizes)} called in turn. " * has_mix
    note += "Each call is at one input size, drawn from the images' mix. " * bool(report.inputs.size_mix)
    note += f"A p99 needs {P99_SAMPLES} samples. {_agreement_note(report)}"
    title = "Warm calls: ms from images in host memory to detections in host memory"
    return Table(title, [_NAME, *headers], rows, note, is_charted=True)


def _cold(report: Report) -> Table:
    on_gpu = report.settings.device == "cuda"
    rows = [
        [marked(row), number(row.first_start.ready_s if row.first_start else None), _restart(row)]
        + [*map(number, phases(row.cold).values()), *[_memory(row)] * on_gpu]
        for row in report.measured
        if row.cold
    ]
    headers = ["Empty\ncaches", "Restart", "= imports", "+ CUDA", "+ load", "+ warm-up", "+ first\nresult"]
    title = "Cold start: seconds from process start to the first result"
    lacks_some = not all(row.first_start for row in report.measured)
    note = ("--thorough measures every start with empty caches." * lacks_some + partial_note(report)).strip()
    return Table(title, [_NAME, *headers, *["Peak GPU\nMB"] * on_gpu], rows, note, is_charted=True)


def _first_calls(report: Report) -> Table:
    sizes, rows = report.settings.batches, list[list[str | Marked]]()
    # At most eight columns, evenly spread, with the first and the last.
    shown = sorted({round(step * (len(sizes) - 1) / 7) for step in range(8)})
    for row in report.measured:
        calls = slowest_first_calls(row)
        by_batch = {
            call.batch: Marked(f"{number(call.ms)}!", "bad") if call.stalls else f"{number(call.ms)} "
            for call in calls
        }
        cells = [by_batch.get(sizes[index], f"{NONE} ") for index in shown]
        worst = max(calls, key=lambda call: call.ratio)
        summary = Marked(f"{times(worst.ratio)}x, call {worst.call}", "bad" if worst.stalls else "")
        rows.append([marked(row), *cells, summary])
    title = "New batch size: ms of the slowest of the first three calls; ! marks a stall"
    note = "Each batch size shows its worst input size." * bool(report.inputs.size_mix)
    headers = [_NAME, *(f"{sizes[index]} " for index in shown), "Worst / warm"]
    return Table(title, headers, rows, note, is_charted=True)


def _traffic(report: Report) -> Table | None:
    used = report.settings.traffic
    if used is None:
        return None
    rows = [
        [row.name, f"{len(replay.samples_ms):,}", number(replay.mean_ms), _p99(replay)]
        + [number(max(replay.samples_ms)), number(replay.images_per_s)]
        for row in report.measured
        if (replay := row.replay)
    ]
    note = f"{used.name} has {used.calls:,} calls. Of those replayed: {describe_mix(Counter(used.sizes))}."
    if len(used.sizes) < used.calls:
        note += (
            f" Only {len(used.sizes):,} were replayed, so a stall weighs more here than in the whole traffic."
        )
    headers = [_NAME, "Calls", "Mean, ms", "p99, ms", "Slowest, ms", "Images/s"]
    return Table("The traffic, replayed from a fresh process", headers, rows, note)


def _load(report: Report) -> Table | None:
    arrivals, limit = report.settings.arrivals, report.settings.budgets.p99_ms
    if arrivals is None or isinstance(arrivals.input, Clip):
        return None
    rows: list[list[str | Marked]] = []
    for row, load in ((each, load) for each in report.measured for load in each.load):
        mean = sum(size * count for size, count in load.batches.items()) / max(sum(load.batches.values()), 1)
        why = "grows" if load.growing else "sent late" if loads.is_late(load, limit) else "no"
        figures = *map(number, (load.rate, load.p50_ms, load.p99_ms)), f"{load.refused:.1%}", f"{mean:.1f}"
        outcome = Marked("yes", "") if loads.holds(load, limit) else Marked(why, "bad")
        rows.append([row.name, *figures, number(load.late_ms), outcome])
    sent = {"files": "image files", "jpeg": "JPEG files", "array": "arrays of the input size"}[arrivals.input]
    note = f"Single {sent} at Poisson times, through submit. Sent late is the generator's own p99. "
    note += f"With under {P99_SAMPLES} requests, the slowest stands for the p99."
    headers = [_NAME, "Requests\n/s", "p50", "p99", "Refused", "Mean\nbatch", "Sent\nlate", "Holds"]
    return Table("Under load: ms from when a request was due to its detections", headers, rows, note)


def _best_sizes(report: Report) -> Table:
    sizes, rows = report.settings.batches, []
    has_mix = len(sizes) > 1
    for row in report.measured:
        option = best_option(row, report.settings)
        best = next(times for times in row.batches if times.batch == option.batch)
        cells = [
            marked(row),
            str(best.batch),
            number(option.images_per_s),
            *_streamed(row, report),
            number(best.p50_ms),
            _p99(best),
        ]
        cells += [number(row.batches[0].p50_ms), number(row.mixed.mean_ms)] * has_mix
        rows.append([*cells, _restart(row), _memory(row)])
    headers = [_NAME, "Batch", "Images/s", *["Stream, images/s"] * _has_stream(report), "p50, ms", "p99, ms"]
    headers += [f"p50 at batch {sizes[0]}", "Mixed sizes, ms"] * has_mix
    note = "From images in host memory to detections in host memory. " + _stream_note(report)
    note += f"Mixed sizes is the mean with batch sizes {format_batches(sizes)} called in turn. " * has_mix
    note += f"A p99 needs {P99_SAMPLES} samples.{partial_note(report)}"
    title = "Warm calls, at the best batch size for the budgets"
    return Table(title, [*headers, "Restart, s", "GPU memory, MB"], rows, note)


def _input_sizes(report: Report) -> Table | None:
    if not (mix := report.inputs.size_mix):
        return None
    batches, rows = report.settings.batches, list[list[str | Marked]]()
    shown = sorted({0, len(batches) - 1})
    for row in report.measured:
        for each, count in zip(row.sizes, mix, strict=False):
            worst = max(map(first_call, each.batches), key=lambda call: call.ratio)
            slowest = f"{number(worst.ms)}{'!' if worst.stalls else ' '}"
            rows.append(
                [row.name, format_sizes([each.size]), f"{count / sum(mix):.0%}"]
                + [number(each.batches[index].p50_ms) for index in shown]
                + [Marked(slowest, "bad" if worst.stalls else "")]
            )
    headers = [_NAME, "Input size", "Share of\nthe images", *(f"Batch {batches[at]}\np50" for at in shown)]
    title = "Each input size: ms of a warm call, and of the worst first call; ! marks a stall"
    return Table(
        title, [*headers, "Worst\nfirst call"], rows, "Worst means furthest above its own warm median."
    )


def _steps(report: Report) -> Table | None:
    inputs, source = report.inputs, report.inputs.source
    if source is None:
        return None
    whole = [row for row in report.measured if not row.only_size]
    tuned = [row for row in whole if row.mode == "tuned"] or whole
    kept = source.matched / source.boxes if source.boxes else None
    canvas = f"wtk's canvas, {format_sizes(report.model.sizes)}"
    # A name, its mAP, that of the step before, and the share of that step's boxes.
    steps = [
        (f"{source.library}, with its own preprocessing", inputs.source_map, None, None),
        (canvas, inputs.reference_map, inputs.source_map, kept),
        *(
            (row.name, each.map, inputs.reference_map, each.matched)
            for row in tuned
            if (each := row.known_accuracy)
        ),
    ]
    rows = []
    for name, score, before, share in steps:
        change = NONE if score is None or before is None else f"{score - before:+.2f}"
        scores = [NONE if score is None else f"{score:.2f}", change] * bool(inputs.annotated)
        rows.append([name, *scores, NONE if share is None else f"{share:.1%}"])
    note = f"The canvas runs in {inputs.reference}, and is held against {source.library}, whose "
    note += f"{source.boxes:,} boxes it need only find again. Each configuration is held against the canvas."
    headers = ["Step", *["mAP", "Change"] * bool(inputs.annotated), "Boxes matched"]
    return Table("From the model's own library to each precision", headers, rows, note)


def _accuracy(report: Report) -> Table:
    rows: list[list[str | Marked]] = []
    for row in report.measured:
        found = row.known_accuracy if is_verified(row) else None
        counts = (
            [f"{count:,}" for count in (found.paired, found.missed, found.extra)] if found else [NONE] * 3
        )
        passes = "no" if inaccuracy(row, report.settings) else "yes" if found else NONE
        rows.append([marked(row), *agreement_cells(row, report), *counts, passes])
    headers = [_NAME, "Matched", *["mAP"] * bool(report.inputs.annotated), "Paired", "Missed", "Extra"]
    return Table("Accuracy", [*headers, "Correct"], rows, _agreement_note(report))


def side_by_side(reports: Mapping[str, Report]) -> list[Table]:
    has_prices = any(report.environment.dollars_per_hour for report in reports.values())

    def chosen(report: Report) -> list[str]:
        batch = report.verdict.batch
        row = report.row(report.recommended)
        price = [
            dollars(report.environment.dollars_per_hour),
            dollars(row_cost(report, row) if row else None),
        ]
        if row is None:
            return ["none", NONE, NONE, NONE, NONE, *price * has_prices]
        option = best_option(row, report.settings)
        return [
            row.name,
            str(batch),
            number(option.images_per_s),
            _p99(option.load or option.timing),
            _restart(row),
            *price * has_prices,
        ]

    on_traffic = all(each.settings.traffic for each in reports.values())
    means = [
        {
            marked(row): (row.replay if on_traffic and row.replay else row.mixed).mean_ms
            for row in each.measured
        }
        for each in reports.values()
    ]

    def cells(name: str) -> list[str]:
        first, *others = (each.get(name) for each in means)
        changes = (f" ({mean / first - 1:+.0%})" if first and mean else "" for mean in others)
        return [number(first), *(number(mean) + change for mean, change in zip(others, changes, strict=True))]

    headers = ["Report", _NAME, "Batch", "Images/s", "p99, ms", "Restart, s"]
    headers += ["An hour", "A million images"] * has_prices
    every = dict.fromkeys(name for each in means for name in each)
    note = max(map(partial_note, reports.values()), key=len).strip()
    title = f"Mean ms a call {'on the traffic' if on_traffic else 'with mixed batch sizes'}"
    return [
        Table("What to deploy on each", headers, [[name, *chosen(each)] for name, each in reports.items()]),
        Table(title, [_NAME, *reports], [[name, *cells(name)] for name in every], note),
    ]
