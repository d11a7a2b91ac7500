"""One report for several GPU types, and which of them to buy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolkit.analysis.budgets import Option, best_option
from toolkit.errors import BadInput
from toolkit.records.formatting import device, dollars, number
from toolkit.records.schema import Machine, Report, Row
from toolkit.records.statistics import overlap

_OWN = ("complete", "environment", "inputs", "verdict", "findings", "pictures")


def split(report: Report) -> list[Report]:
    """A plain report for each machine that has rows; for a plain report, itself."""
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
    """What to gate one machine's report against. Only two plain reports may be of different machines."""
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
    offers = _offers(named)
    machines = [
        Machine(name=name, **{own: getattr(each, own) for own in _OWN}) for name, each in named.items()
    ]
    machines += [Machine(name=name, failure=why) for name, why in failed.items()]
    rows = tuple(
        row.model_copy(update={"machine": name, "dollars_per_million": cost(report, row)})
        for name, report in named.items()
        for row in report.rows
    )
    shared = {"complete": complete, "rows": rows, "machines": tuple(machines), "pictures": ()}
    best = offers[0].report if offers else reports[0]
    return best.model_copy(update={**shared, "purchase": purchase(named) if complete else None})


def cost(report: Report, row: Row) -> float | None:
    return per_million(report, best_option(row, report.settings).images_per_s) if row.status == "ok" else None


def per_million(report: Report, images_per_s: float) -> float | None:
    """Dollars for a million images, if the GPU is kept busy."""
    price = report.environment.dollars_per_hour
    return price and round(price / 3600 / images_per_s * 1e6, 6)


@dataclass(frozen=True)
class _Offer:
    name: str
    report: Report
    option: Option

    @property
    def cost(self) -> float | None:
        return per_million(self.report, self.option.images_per_s)

    def __str__(self) -> str:
        price = "" if self.cost is None else f"{dollars(self.cost)} a million images, at "
        option = self.option
        return f"{price}{number(option.images_per_s)} images/s with {option.row.name} {option.where}"


def _offers(reports: Mapping[str, Report]) -> list[_Offer]:
    """The recommended rows, best first: by cost, and those without a price by speed after them."""
    offers = [
        _Offer(name, report, best_option(row, report.settings))
        for name, report in reports.items()
        for row in report.measured
        if row.key == report.recommended
    ]
    return sorted(offers, key=lambda offer: (offer.cost is None, offer.cost, -offer.option.images_per_s))


def purchase(reports: Mapping[str, Report]) -> str:
    offers = _offers(reports)
    if not offers:
        return "No machine has a correct tuned row inside the budgets, so none is recommended."
    best, *others = offers
    rivals = [offer for offer in others if (offer.cost is None) == (best.cost is None)]
    rank = "the only candidate" if not others else "the fastest" if best.cost is None else "the cheapest"
    text = f"{best.name} is {rank}: {best}."
    if ties := [offer.name for offer in rivals if overlap(_worth(best), _worth(offer))]:
        text += f" It is a tie with {', '.join(ties)}."
    if (others or best.cost is None) and (unpriced := [offer.name for offer in offers if offer.cost is None]):
        text += f" To rank {', '.join(unpriced)} by cost, give --price TYPE=DOLLARS_PER_HOUR."
    if unfit := [name for name, report in reports.items() if not report.recommended]:
        text += f" No row is recommended on {', '.join(unfit)}."
    return text


def _worth(offer: _Offer) -> tuple[float, float]:
    """The interval of its throughput, for a dollar if it has a price."""
    price, (low, high) = offer.report.environment.dollars_per_hour or 1, offer.option.interval
    return low / price, high / price


def match_prices(prices: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """By machine. A price names one in any letter case, by its whole name or by words of it."""
    matched = {}
    for given, price in prices.items():
        found = [name for name in names if _words(name) == _words(given)]
        found = found or [name for name in names if _words(given) in _words(name)]
        if len(found) != 1:
            how = "fits several machines" if found else "names no machine here"
            raise BadInput(f"--price {given} {how}. Use one of: {', '.join(found or names)}.")
        matched[found[0]] = price
    return matched


def _words(name: str) -> str:
    return f" {' '.join(name.casefold().replace('-', ' ').replace('_', ' ').split())} "


def priced(report: Report, price: float | None, gpu_type: str | None = None) -> Report:
    machine = report.environment
    update = {"dollars_per_hour": price or machine.dollars_per_hour, "gpu_type": gpu_type or machine.gpu_type}
    return report.model_copy(update={"environment": machine.model_copy(update=update)})
