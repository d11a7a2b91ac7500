"""Durations, amounts of memory and shares as people write them."""

import re
from collections.abc import Mapping

from toolkit.errors import BadInput

_SECONDS = {"us": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
# Powers of two, as nvidia-smi counts.
_MEGABYTES = {"m": 1, "mb": 1, "mi": 1, "mib": 1, "g": 1024, "gi": 1024, "gb": 1024, "gib": 1024}


def _quantity(text: str, units: Mapping[str, float]) -> float | None:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*(\S*)", text.strip().casefold())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_seconds(name: str, text: str) -> float:
    if not (value := _quantity(text, _SECONDS)):
        raise BadInput(f"{name} {text!r} is not a time above 0. Write it with its unit, as 10ms, 5s or 2m.")
    return value


def parse_megabytes(name: str, text: str) -> float:
    if not (value := _quantity(text, _MEGABYTES)):
        raise BadInput(f"{name} {text!r} is not an amount of memory above 0. Write it as 2GB or 512MB.")
    return value


def parse_share(name: str, text: str) -> float:
    """0..1, from `0.99` or `99%`."""
    value = _quantity(text, {"": 1, "%": 0.01})
    if value is None or value > 1:
        raise BadInput(f"{name} {text!r} is not a share. Write it as 10% or 0.1, up to 100%.")
    return round(value, 12)


MAX_RATE = 100_000


def parse_rate(name: str, text: str) -> float | None:
    """Requests a second, or None for max."""
    if text.strip().lower() == "max":
        return None
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*(k?)\s*(?:/\s*s|rps|qps)?\s*", text.lower())
    rate = float(match[1]) * (1000 if match[2] else 1) if match else 0
    if not 0.1 <= rate <= MAX_RATE:
        raise BadInput(
            f"{name} {text!r} is not a rate. Write requests a second, from 0.1 to {MAX_RATE}, or max."
        )
    return rate
