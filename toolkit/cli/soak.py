from typing import Annotated

import typer
from typer import Option

from toolkit.cli.common import console, options, running, studies
from toolkit.deployment import units
from toolkit.errors import BadInput
from toolkit.package.batches import parse_batches

MAX_DAYS = 30
MAX_GAP_S = 3600


def command(
    context: typer.Context,
    folder: running.Folder,
    backend: running.Backend = None,
    precision: running.Precision = None,
    duration: Annotated[str, Option(metavar="TIME", help="How long to keep up the load.")] = "10m",
    batch: Annotated[
        str | None, Option(metavar="SIZES", help="Batch sizes to mix. Default: all that are warm.")
    ] = None,
    max_drop: Annotated[str, Option(metavar="SHARE", help="Exit 1 if throughput falls by more.")] = "10%",
    idle: Annotated[
        str | None,
        Option(
            metavar="TIMES|none", help="Pauses to time a call after. Default: 100ms,1s, and 5s from 1m up."
        ),
    ] = None,
    images: running.Images = None,
    device: options.Device = "auto",
    output: running.Output = None,
    timeout: options.Timeout = 600,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Keep up a load, and find when and why throughput falls."""
    with console.explaining(verbose):
        from toolkit.package.folder import open_package
        from toolkit.soak.run import SoakOrder, soak

        duration_s = units.parse_seconds("--duration", duration)
        if duration_s > MAX_DAYS * 86400:
            raise BadInput(f"--duration {duration} is over the limit of {MAX_DAYS} days. Soak for less.")
        load = SoakOrder(duration_s, _gaps(idle, duration_s), units.parse_share("--max-drop", max_drop))
        sizes = () if batch is None else parse_batches(batch)
        package = open_package(folder)
        choice = running.choose_row(package, backend, precision, device, sizes)
        plan = studies.make_plan(context, package, choice, sizes or range(1, choice.max_batch + 1))
        with console.progress_bar() as progress:
            study = soak(plan, load, progress)
        studies.publish(study, plan.path, json)


def _gaps(text: str | None, duration_s: float) -> tuple[float, ...]:
    if text is None:
        return (0.1, 1, 5) if duration_s >= 60 else (0.1, 1)
    if text.strip().lower() in ("none", "0"):
        return ()
    gaps = sorted({units.parse_seconds("--idle", part) for part in text.split(",")})
    if gaps[-1] > MAX_GAP_S:
        raise BadInput(f"--idle {text} has a pause over the limit of an hour. Use shorter ones.")
    return tuple(gaps)
