"""Figures and names as every view of a report writes them."""

from collections.abc import Iterable

from toolkit.package.batches import format_batches
from toolkit.package.manifest import Cold
from toolkit.package.sizes import format_sizes
from toolkit.records.schema import Environment, Report, Row, RowKey, RowStudy

NONE = "-"


def number(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}"


def dollars(amount: float | None) -> str:
    return NONE if amount is None else f"${amount:,.2f}" if amount >= 1 else f"${amount:#.3g}"


def clock(seconds: float) -> str:
    """A time into a run, as 1:30 or 2:01:30."""
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"


def names(rows: Iterable[RowKey]) -> str:
    return ", ".join(row.name for row in rows)


def outcome(row: Row) -> str:
    if not row.batches:
        return row.status
    return f"{row.batches[-1].p50_ms:,.2f} ms at batch {row.batches[-1].batch}"


def marked(row: Row) -> str:
    """Its name in a table or a chart."""
    return row.name + "*" * row.partial


def partial_note(report: Report) -> str:
    """What the mark means, if any row has it."""
    row = next((row for row in report.measured if row.partial), None)
    if row is None:
        return ""
    size = f" and the input size {format_sizes([row.only_size])}" if row.only_size else ""
    batches = format_batches(times.batch for times in row.batches)
    return f" * Measured for comparison, only at batch {batches}{size}."


def subject(report: Report | RowStudy) -> str:
    sizes = report.model.sizes
    tiles = report.settings.tiles if isinstance(report, Report) else None
    cut = f" in tiles of {format_sizes([tiles.size])}" if tiles and tiles.size else ""
    return report.model.name + (f" at {format_sizes(sizes)}" if sizes else "") + cut


def device(report: Report | RowStudy) -> str:
    machine = report.environment
    if machine.gpu and (report.settings if isinstance(report, Report) else report.row).device == "cuda":
        return machine.gpu.name
    return f"the CPU ({machine.cpu}, {machine.cores} cores)"


def heading(report: Report | RowStudy) -> str:
    return f"{subject(report)} on {device(report)}"


def phases(cold: Cold) -> dict[str, float]:
    return {
        "imports": cold.python_s + cold.imports_s,
        "CUDA": cold.cuda_s,
        "load": cold.load_s,
        "warm-up": cold.prepare_s,
        "first result": cold.first_result_s,
    }


def machine_facts(facts: Environment) -> dict[str, str]:
    gpu = facts.gpu
    return {
        "GPU": f"{gpu.name}, {gpu.memory_mb:,} MB, driver {facts.driver}, CUDA {gpu.cuda}" if gpu else "none",
        "CPU": f"{facts.cpu}, {facts.cores} cores",
        "System": f"{facts.system}, Python {facts.python}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in facts.versions.items()),
    }
