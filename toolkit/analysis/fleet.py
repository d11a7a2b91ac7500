"""One report for several GPU types: splitting it and merging it."""

from collections.abc import Mapping, Sequence

from toolkit.analysis.cost import offers, purchase, row_cost
from toolkit.records.formatting import device
from toolkit.records.schema import Machine, Report

_OWN = ("complete", "environment", "inputs", "verdict", "findings", "pictures", "steps")


def split(report: Report) -> list[Report]:
    """One report for each machine that was measured. A report of one machine gives itself."""
    return [
        report.model_copy(
            update={name: getattr(machine, name) for name in _OWN}
            | {"rows": tuple(row for row in report.rows if row.machine == machine.name)}
            | {"machines": (), "purchase": None}
        )
        for machine in report.machines
        if machine.environment and machine.inputs
    ] or [report]


def counterpart(report: Report, baseline: Report) -> Report | None:
    """The part of `baseline` to gate against. Hardware may differ only if neither is from a cluster."""
    own, parts = report.environment.gpu_type, split(baseline)
    if not (own or baseline.machines):
        return baseline
    if own and baseline.machines:
        return next((part for part in parts if part.environment.gpu_type == own), None)
    return next((part for part in parts if device(part) == device(report)), None)


def failures(report: Report) -> dict[str, str]:
    return {machine.name: machine.failure for machine in report.machines if machine.failure}


def losses(report: Report) -> list[str]:
    return [f"Nothing was measured on {name}: {why}" for name, why in failures(report).items()]


def merge(reports: Sequence[Report], failed: Mapping[str, str], complete: bool) -> Report:
    """`reports` are assessed, and each names its GPU type."""
    named = {str(report.environment.gpu_type): report for report in reports}
    machines = [
        Machine(name=name, **{own: getattr(each, own) for own in _OWN}) for name, each in named.items()
    ]
    machines += [Machine(name=name, failure=why) for name, why in failed.items()]
    rows = tuple(
        row.model_copy(update={"machine": name, "dollars_per_million": row_cost(report, row)})
        for name, report in named.items()
        for row in report.rows
    )
    shared = {"complete": complete, "rows": rows, "machines": tuple(machines), "pictures": ()}
    best = next((offer.report for offer in offers(named)), reports[0])
    return best.model_copy(update={**shared, "purchase": purchase(named) if complete else None})
