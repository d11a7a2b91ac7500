"""The `wtk` command. Each subcommand parses, calls and prints; heavy imports wait until it runs."""

import signal
import warnings
from typing import Annotated

import typer

from toolkit import __version__
from toolkit.cli import build_engine, compare, detect, doctor, export, pipeline, report, soak, triton
from toolkit.cli.common import console, options
from toolkit.cli.common.help import Command, Commands

app = typer.Typer(
    help="Take a PyTorch object detector to production on an NVIDIA GPU.",
    epilog="Start with: wtk compare MODEL --images photos/",
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("export", cls=Command)(export.command)
app.command("build-engine", cls=Command)(build_engine.command)
app.command("compare", cls=Command)(compare.command)
app.command("report", cls=Command)(report.command)
app.command("detect", cls=Command)(detect.command)
app.command("triton", cls=Command)(triton.command)
app.command("doctor", cls=Command)(doctor.command)
app.command("soak", cls=Command)(soak.command)
app.command("pipeline", cls=Command)(pipeline.command)


def _version(asked: bool) -> None:
    if asked:
        print(f"wtk {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    verbose: options.Verbose = False,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    console.start_logging(verbose)


def main() -> None:
    # A job scheduler's SIGTERM gets the same tidy ending as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # wtk has a limit of its own
    app(prog_name="wtk")
