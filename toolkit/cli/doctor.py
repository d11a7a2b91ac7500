from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from toolkit.cli.common import console, options, studies
from toolkit.cli.common.reproduce import restate
from toolkit.errors import BadInput
from toolkit.package.literals import BACKENDS


def command(
    context: typer.Context,
    backends: options.Backends = None,
    device: options.Device = "auto",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="For the JSON and the page. Default: build."),
    ] = None,
    timeout: options.Timeout = 600,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Check the driver, the GPU and each library."""
    with console.explaining(verbose):
        from toolkit.doctor.run import examine
        from toolkit.runtime.choice import resolve_device
        from toolkit.runtime.gpu.cuda import unsupported

        asked = options.choices("--backends", backends, BACKENDS) or BACKENDS
        named = options.device(device)
        where = "cpu" if unsupported() else resolve_device(named)  # a finding then says why
        options.patience(timeout)
        try:
            path = studies.destination(output or Path("build"), "doctor")
        except BadInput as error:
            if output:
                raise
            # A read-only container is just where a doctor is needed.
            console.log.warning("Nothing will be saved: %s", error)
            path = None
        with console.progress_bar() as progress:
            study = examine(asked, where, timeout, progress)
        studies.publish(study.model_copy(update={"command": restate(context, output=None)}), path, json)
