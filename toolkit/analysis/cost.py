"""The cost of a million images, or of a camera, on each GPU type, and which type to buy."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolkit.analysis.budgets import OperatingPoint, best_option
from toolkit.analysis.cameras import most_held
from toolkit.analysis.loads import amount
from toolkit.errors import BadInput
from toolkit.records.formatting import dollars, number
from toolkit.records.schema import Report, Row
from toolkit.records.statistics import overlap

HOURS_A_MONTH = 730


def row_cost(report: Report, row: Row) -> float | None:
    return per_million(report, best_option(row, report.settings).images_per_s) if row.status == "ok" else None


def per_million(report: Report, images_per_s: float) -> float | None:
    """Dollars for a million images, if the GPU is kept busy."""
    price = report.environment.dollars_per_hour
    return price and round(price / 3600 / images_per_s * 1e6, 6)


def per_camera_month(report: Report, row: Row) -> float | None:
    """Dollars, if the cameras that held have the GPU to themselves."""
    price, count = report.environment.dollars_per_hour, most_held(row, report.settings.budgets.p99_ms)
    return round(price * HOURS_A_MONTH / count, 4) if price and count else None


def with_camera_costs(report: Report) -> Report:
    rows = (
        row.model_copy(update={"dollars_per_camera_month": per_camera_month(report, row)})
        for row in report.rows
    )
    return report.model_copy(update={"rows": tuple(rows)})


@dataclass(frozen=True)
class Offer:
    name: str
    report: Report
    option: OperatingPoint

    @property
    def cost(self) -> float | None:
        return per_camera_month(self.report, self.option.row) or per_million(
            self.report, self.option.images_per_s
        )

    def __str__(self) -> str:
        option = self.option
        if option.load and option.load.cameras:
            price = "" if self.cost is None else f"{dollars(self.cost)} a camera for a month, at "
            return f"{price}{amount(option.load)} with {option.row.name}"
        price = "" if self.cost is None else f"{dollars(self.cost)} a million images, at "
        return f"{price}{number(option.images_per_s)} images/s with {option.row.name} {option.where}"


def offers(reports: Mapping[str, Report]) -> list[Offer]:
    """The recommended rows, best first: by cost, and those without a price by speed after them."""
    found = [
        Offer(name, report, best_option(row, report.settings))
        for name, report in reports.items()
        for row in report.measured
        if row.key == report.recommended
    ]
    return sorted(found, key=lambda offer: (offer.cost is None, offer.cost, -offer.option.images_per_s))


def purchase(reports: Mapping[str, Report]) -> str:
    ranked = offers(reports)
    if not ranked:
        return "No machine has a correct configuration inside the budgets, so none is recommended."
    best, *others = ranked
    rivals = [offer for offer in others if (offer.cost is None) == (best.cost is None)]
    rank = "the only candidate" if not others else "the fastest" if best.cost is None else "the cheapest"
    text = f"{best.name} is {rank}: {best}." if best.name else f"It costs {best}."
    if ties := [offer.name for offer in rivals if overlap(_worth(best), _worth(offer))]:
        text += f" It is a tie with {', '.join(ties)}."
    if (others or best.cost is None) and (unpriced := [offer.name for offer in ranked if offer.cost is None]):
        text += f" To rank {', '.join(unpriced)} by cost, give --price TYPE=DOLLARS_PER_HOUR."
    if unfit := [name for name, report in reports.items() if not report.recommended]:
        text += f" No configuration is recommended on {', '.join(unfit)}."
    return text


def _worth(offer: Offer) -> tuple[float, float]:
    """The interval of its throughput, for a dollar if it has a price."""
    price, (low, high) = offer.report.environment.dollars_per_hour or 1, offer.option.interval
    return low / price, high / price


def match_prices(prices: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """By machine. A price names one in any letter case, by its whole name or by words of it.

    A price without a name is that of the only machine.
    """
    matched = {}
    for given, price in prices.items():
        found = [name for name in names if _words(name) == _words(given)]
        found = found or [name for name in names if not given or _words(given) in _words(name)]
        if len(found) != 1:
            how = "fits several machines" if found else "names no machine here"
            raise BadInput(f"--price {given or price} {how}. Use one of: {', '.join(found or names)}.")
        matched[found[0]] = price
    return matched


def _words(name: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", name.casefold())) + " "


def priced(report: Report, price: float | None, gpu_type: str | None = None) -> Report:
    machine = report.environment
    update = {"dollars_per_hour": price or machine.dollars_per_hour, "gpu_type": gpu_type or machine.gpu_type}
    return with_camera_costs(report.model_copy(update={"environment": machine.model_copy(update=update)}))


def advice(reports: Mapping[str, Report]) -> str | None:
    """Which machine to buy, where that is the question."""
    if list(reports) == [""] and not reports[""].recommended:  # this machine alone, whose verdict says why
        return None
    asked = any(each.environment.gpu_type or each.environment.dollars_per_hour for each in reports.values())
    return purchase(reports) if asked and all(each.complete for each in reports.values()) else None
