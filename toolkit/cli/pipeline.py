from typing import Annotated

import typer
from typer import Option

from toolkit.cli.common import console, options, running, studies
from toolkit.package.batches import parse_batches


def command(
    context: typer.Context,
    folder: running.Folder,
    images: running.Images = None,
    workers: Annotated[str, Option(metavar="COUNTS", help="Numbers of decoding threads to try.")] = "1,2,4,8",
    batch: Annotated[
        str | None,
        Option(metavar="SIZES", help="Batch sizes to try. Default: 1,2,4... up to toolkit.load's largest."),
    ] = None,
    backend: running.Backend = None,
    precision: running.Precision = None,
    device: options.Device = "auto",
    quick: Annotated[bool, Option("--quick", help="Time one short pass of each setting, not three.")] = False,
    output: running.Output = None,
    timeout: options.Timeout = 600,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Find the best batch size and number of decoding threads."""
    with console.explaining(verbose):
        from toolkit.package.folder import open_package
        from toolkit.pipeline.run import sweep
        from toolkit.runtime.detector import whole_number
        from toolkit.system.threads import MAX_WORKERS

        threads = parse_batches(workers, "--workers")
        whole_number("--workers", threads[-1], MAX_WORKERS)
        sizes = () if batch is None else parse_batches(batch)
        package = open_package(folder)
        choice = running.choose_row(package, backend, precision, device, sizes)
        doubling = {min(2**power, choice.max_batch) for power in range(choice.max_batch.bit_length() + 1)}
        plan = studies.make_plan(context, package, choice, sizes or sorted(doubling))
        with console.progress_bar() as progress:
            study = sweep(plan, threads, quick, progress)
        studies.publish(study, plan.path, json)
