"""The flags that state a deployment, laid over `--profile`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from toolkit.cli.common import console, options
from toolkit.deployment import units
from toolkit.errors import BadInput
from toolkit.package.batches import format_batches, parse_batches
from toolkit.package.literals import PRECISIONS, SENT, Size
from toolkit.package.sizes import format_sizes, parse_sizes

if TYPE_CHECKING:
    from toolkit.deployment.traffic import Traffic
    from toolkit.package.folder import Package
    from toolkit.package.literals import Precision
    from toolkit.package.manifest import ProfileGoal
    from toolkit.records.schema import Arrivals, Budgets

MAX_PROFILES = 64

ProfileName = Annotated[
    str | None,
    Option(
        "--profile",
        metavar="FILE|NAME",
        help="A deployment profile: a YAML file, or single-camera, batching-server or offline.",
    ),
]
TrafficFile = Annotated[
    Path | None,
    Option("--traffic", metavar="FILE", help="Your calls' batch sizes: a log, or a size,count table."),
]
MaxProfiles = Annotated[
    str | None,
    Option(
        metavar="N",
        help="The most optimization profiles for an engine. Default: as built, else 3, or 8 on RTX.",
    ),
]
Rate = Annotated[
    str | None,
    Option(
        metavar="N|max", help="Send this many single images a second at random times, and judge --p99 there."
    ),
]
Input = Annotated[
    str | None,
    Option("--input", metavar="jpeg|array", help="What --rate sends. Default: the files as they are."),
]
P99 = Annotated[str | None, Option("--p99", metavar="TIME", help="For a call's 99th percentile, as in 10ms.")]
ColdStart = Annotated[
    str | None, Option(metavar="TIME", help="From process start to the first result, as in 5s.")
]
MaxMemory = Annotated[str | None, Option(metavar="SIZE", help="For GPU memory, as in 2GB.")]
MinMatched = Annotated[
    str | None, Option(metavar="SHARE", help="Of the reference's boxes, that must be matched, as in 99%.")
]
MaxMapDrop = Annotated[
    float | None,
    Option(metavar="POINTS", help="A configuration that loses more is not recommended. Default: 0.5."),
]

MinMap = Annotated[
    str | None,
    Option(metavar="POINTS", help="The least mAP. Of several candidates, the fastest to reach it wins."),
]

T = TypeVar("T")


@dataclass(frozen=True)
class Deployment:
    """None, or nothing, where neither a flag nor the profile says."""

    batches: tuple[int, ...] | None
    batches_are_traffics: bool  # no sizes were stated, so these are the traffic's own
    traffic: "Traffic | None"
    max_profiles: int | None
    sizes: tuple[Size, ...]
    auto_size: bool
    precisions: tuple["Precision", ...]
    budgets: "Budgets"
    arrivals: "Arrivals | None"
    min_matched: float | None
    max_map_drop: float | None

    @property
    def limits_accuracy(self) -> bool:
        return self.min_matched is not None or self.max_map_drop is not None

    @property
    def demand(self) -> "ProfileGoal":
        from toolkit.package.manifest import ProfileGoal

        return ProfileGoal(
            traffic=dict(self.traffic.counts) if self.traffic else {}, max_profiles=self.max_profiles
        )

    def refuse_other_sizes(self, present: Sequence[Size], holder: object) -> None:
        if self.sizes and present and set(self.sizes) != set(present):
            asked = format_sizes(self.sizes)
            raise BadInput(
                f"The profile asks for size {asked}, and {holder} is for {format_sizes(present)}. "
                f"Export with --size {asked}, or change the profile."
            )


def resolve(profile: str | None, **flags: object) -> Deployment:
    """`flags` are named as the profile's keys, with underscores."""
    from toolkit.deployment.profile import as_traffic, read_profile
    from toolkit.package.precisions import TRAITS
    from toolkit.records.schema import Arrivals, Budgets

    entries: dict[str, tuple[str, str | Traffic]] = dict(read_profile(profile)) if profile is not None else {}
    if flags.get("batch") is not None or flags.get("traffic") is not None:
        # Both say which sizes to expect, so either flag replaces both keys.
        entries = {key: entry for key, entry in entries.items() if key not in ("batch", "traffic")}
    for name, value in flags.items():
        if value is not None:
            entries[name.replace("_", "-")] = f"--{name.replace('_', '-')}", str(value)

    def parsed(key: str, parse: Callable[[str, str], T]) -> T | None:
        return parse(entries[key][0], str(entries[key][1])) if key in entries else None

    traffic = as_traffic(*entries["traffic"]) if "traffic" in entries else None
    batches = parsed("batch", lambda name, text: parse_batches(text, name))
    min_matched = parsed("min-matched", units.parse_share)
    if flags.get("min_matched") and min_matched is not None and min_matched < TRAITS["fp32"].floor:
        floors = ", ".join(f"{traits.floor:.0%} in {name}" for name, traits in TRAITS.items())
        console.log.warning("--min-matched can only raise the floors, which are %s.", floors)
    auto_size = bool(parsed("size", lambda _, text: options.is_auto(text)))
    p99_s = parsed("p99", units.parse_seconds)
    sent = parsed("input", lambda name, text: options.choice(name, text, SENT))
    if sent and "rate" not in entries:
        raise BadInput(f"{entries['input'][0]} says what --rate sends. Add a rate, or drop it.")
    arrivals = parsed(
        "rate", lambda name, text: Arrivals(rate=units.parse_rate(name, text), input=sent or "files")
    )
    return Deployment(
        arrivals=arrivals,
        batches=_cover(batches, traffic.counts) if traffic else batches,
        batches_are_traffics=bool(traffic and not batches),
        traffic=traffic,
        max_profiles=parsed("max-profiles", _max_profiles),
        sizes=() if auto_size else parsed("size", lambda name, text: parse_sizes(text, name)) or (),
        auto_size=auto_size,
        precisions=parsed("precision", lambda name, text: options.choices(name, text, PRECISIONS)) or (),
        budgets=Budgets(
            p99_ms=p99_s and round(p99_s * 1000, 9),
            cold_start_s=parsed("cold-start", units.parse_seconds),
            memory_mb=parsed("max-memory", units.parse_megabytes),
            min_map=parsed("min-map", _least_map),
        ),
        min_matched=min_matched,
        max_map_drop=parsed("max-map-drop", _points),
    )


def _cover(batches: tuple[int, ...] | None, traffic: Mapping[int, int]) -> tuple[int, ...]:
    if batches and (outside := set(traffic) - set(batches)):
        raise BadInput(
            f"The traffic has batch {format_batches(outside)}, outside the sizes {format_batches(batches)}. "
            "Widen the batch sizes, or leave them out to take the traffic's own."
        )
    return batches or tuple(traffic)


def _max_profiles(name: str, text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,3}", text.strip()) and 1 <= int(text) <= MAX_PROFILES):
        raise BadInput(f"{name} {text!r} is out of range. Use a whole number from 1 to {MAX_PROFILES}.")
    return int(text)


def _points(name: str, text: str) -> float:
    try:
        if 0 <= float(text) <= 100:
            return float(text)
    except ValueError:
        pass
    raise BadInput(f"{name} {text} is out of range. Use mAP points from 0 to 100.")


def _least_map(name: str, text: str) -> float:
    if 0 < (points := _points(name, text.strip().removesuffix("%"))) < 1:
        raise BadInput(f"{name} {text} looks like a share, and mAP is from 0 to 100. Write {100 * points:g}.")
    return points


def possible(batches: Sequence[int], package: "Package", were_asked: bool) -> tuple[int, ...]:
    """The batch sizes, unless the package takes only one."""
    if (fixed := package.manifest.fixed_batch) is None:
        return tuple(batches)
    if were_asked and tuple(batches) != (fixed,):
        console.log.warning(
            "The model's ONNX file takes only batch %d, so that is used in place of %s.",
            fixed,
            format_batches(batches),
        )
    return (fixed,)
