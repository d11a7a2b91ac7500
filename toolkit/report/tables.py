"""A report's figures as rows of text, for the page, for Markdown and for setting reports side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolkit.analysis.budgets import best_option
from toolkit.analysis.cost import row_cost
from toolkit.analysis.verdict import inaccuracy, pace
from toolkit.deployment.traffic import describe_mix
from toolkit.package.batches import format_batches
from toolkit.records import formatting
from toolkit.records.formatting import NONE, number
from toolkit.records.schema import BatchTimes, Environment, Replay, Report, Row


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    prose: bool = False  # words rather than figures, so set to the left


def p99(timing: BatchTimes | Replay) -> str:
    return number(timing.p99_ms) if timing.p99_interval_ms else "too few"


def speed(report: Report) -> Table:
    sizes, rows = report.settings.batches, []
    for row in report.measured:
        best = best_option(row, report.settings)
        times = row.batches[sizes.index(best.batch)]
        rows.append(
            [
                row.name,
                str(times.batch),
                number(times.images_per_s),
                number(times.p50_ms),
                p99(times),
                number(row.batches[0].p50_ms),
                number(pace(row).mean_ms),
                number(row.cold.ready_s if row.cold else None),
                f"{row.gpu_memory.peak_mb:,}" if row.gpu_memory else NONE,
            ]
        )
    headers = ["Row", "Batch", "Images/s", "p50, ms", "p99, ms", f"p50 at batch {sizes[0]}", "Rotation, ms"]
    return Table(
        "Warm calls",
        [*headers, "Restart, s", "GPU memory, MB"],
        rows,
        "Each row at its best batch size for the budgets, from images in host memory to detections in host "
        f"memory. Rotation is the mean with sizes {format_batches(sizes)} in turn. A p99 needs 100 samples.",
    )


def traffic(report: Report) -> Table | None:
    used = report.settings.traffic
    if used is None:
        return None
    rows = [
        [
            row.name,
            f"{len(replay.samples_ms):,}",
            number(replay.mean_ms),
            p99(replay),
            number(max(replay.samples_ms)),
            number(replay.images_per_s),
        ]
        for row in report.measured
        if (replay := row.replay)
    ]
    note = f"{used.name} has {used.calls:,} calls."
    note += f" Of those replayed: {describe_mix(Counter(used.sizes))}."
    if len(used.sizes) < used.calls:
        note += (
            f" A sample of {len(used.sizes):,} was replayed, in which a stall weighs more than in the whole."
        )
    headers = ["Row", "Calls", "Mean, ms", "p99, ms", "Slowest, ms", "Images/s"]
    return Table("The traffic, replayed from a fresh process", headers, rows, note)


def accuracy(report: Report) -> Table:
    inputs, rows = report.inputs, []
    for row in report.measured:
        found = row.accuracy
        if found is None or found.matched is None:
            cells = ["not verified", NONE, NONE, NONE]
        else:
            cells = [f"{found.matched:.1%}", f"{found.paired:,}", f"{found.missed:,}", f"{found.extra:,}"]
        if inputs.annotated:
            cells.append(NONE if found is None or found.map is None else f"{found.map:.2f}")
        enough = "no" if inaccuracy(row, report.settings) else NONE if cells[1] == NONE else "yes"
        rows.append([row.name, *cells, enough])
    headers = [
        "Row",
        "Matched",
        "Paired",
        "Missed",
        "Extra",
        *["mAP"] * bool(inputs.annotated),
        "Good enough",
    ]
    return Table("Accuracy", headers, rows, agreement_note(report))


def agreement_note(report: Report) -> str:
    inputs = report.inputs
    what = "outputs" if report.model.head == "raw" else f"boxes above {report.settings.threshold:g}"
    score = "" if inputs.reference_map is None else f", whose mAP is {inputs.reference_map:.2f}"
    return f"Matched: {what} on {inputs.count} images, against {inputs.reference}{score}."


def remarks(report: Report) -> dict[tuple[str, str], list[Row]]:
    """The rows that were skipped, failed or have a note, by that word and its text."""
    grouped: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        if row.status != "ok":
            grouped.setdefault((row.status.capitalize(), row.reason or ""), []).append(row)
        for note in row.notes:
            grouped.setdefault(("Note", note), []).append(row)
    return grouped


def ways(report: Report) -> dict[str, str]:
    """How each backend was called."""
    modes: dict[str, dict[str, str]] = {}
    for row in report.rows:
        if row.runs:
            modes.setdefault(row.backend, {})[row.mode] = f"{row.mode} is {row.runs}"
    return {backend: "; ".join(each.values()) for backend, each in modes.items()}


def machine(facts: Environment) -> dict[str, str]:
    gpu = facts.gpu
    return {
        "GPU": f"{gpu.name}, {gpu.memory_mb:,} MB, driver {facts.driver}, CUDA {gpu.cuda}" if gpu else "none",
        "CPU": f"{facts.cpu}, {facts.cores} cores",
        "System": f"{facts.system}, Python {facts.python}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in facts.versions.items()),
    }


def environment(report: Report) -> dict[str, str]:
    return {
        "Measured": report.created + (", with --quick" if report.settings.quick else ""),
        **machine(report.environment),
        **ways(report),
        "Inputs": f"{report.inputs.count} images, SHA-256 {report.inputs.sha256[:16]}",
        **{f"{name} graph": f"SHA-256 {digest[:16]}" for name, digest in report.model.onnx_sha256.items()},
    }


def label(reports: Sequence[Report], files: Sequence[str]) -> dict[str, Report]:
    """Reports by their device, with the file where that does not tell them apart."""
    devices = [each.environment.gpu_type or formatting.device(each).removeprefix("the ") for each in reports]
    counts = Counter(devices)
    return {
        device if counts[device] == 1 else f"{file}: {device}": report
        for device, file, report in zip(devices, files, reports, strict=True)
    }


def side_by_side(reports: Mapping[str, Report]) -> list[Table]:
    has_prices = any(report.environment.dollars_per_hour for report in reports.values())

    def chosen(report: Report) -> list[str]:
        verdict = report.verdict
        row = next((row for row in report.measured if row.key == report.recommended), None)
        price = [
            formatting.dollars(report.environment.dollars_per_hour),
            formatting.dollars(row_cost(report, row) if row else None),
        ]
        if row is None:
            return ["none", NONE, NONE, NONE, NONE, *price * has_prices]
        timing = row.replay or next(times for times in row.batches if times.batch == verdict.batch)
        restart = number(row.cold.ready_s if row.cold else None)
        return [
            row.name,
            str(verdict.batch),
            number(timing.images_per_s),
            p99(timing),
            restart,
            *price * has_prices,
        ]

    on_traffic = all(each.settings.traffic for each in reports.values())
    means = [
        {row.name: (row.replay if on_traffic and row.replay else pace(row)).mean_ms for row in each.measured}
        for each in reports.values()
    ]

    def cells(name: str) -> list[str]:
        first, *others = (each.get(name) for each in means)
        changes = (f" ({mean / first - 1:+.0%})" if first and mean else "" for mean in others)
        return [number(first), *(number(mean) + change for mean, change in zip(others, changes, strict=True))]

    every = dict.fromkeys(name for each in means for name in each)
    return [
        Table(
            "What to deploy on each",
            [
                "Report",
                "Row",
                "Batch",
                "Images/s",
                "p99, ms",
                "Restart, s",
                *["An hour", "A million images"] * has_prices,
            ],
            [[name, *chosen(report)] for name, report in reports.items()],
        ),
        Table(
            f"Mean ms a call {'on the traffic' if on_traffic else 'with the sizes in rotation'}",
            ["Row", *reports],
            [[name, *cells(name)] for name in every],
        ),
    ]
