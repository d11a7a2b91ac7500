"""The `wtk` command. Each subcommand parses, calls and prints; heavy imports wait until it runs."""

import signal
import warnings
from typing import Annotated

import typer

from toolkit import __version__
from toolkit.cli import build_engine, compare, detect, doctor, export, pipeline, report, soak, triton
from toolkit.cli.common import console, options

app = typer.Typer(
    help="Take a PyTorch object detector to production on an NVIDIA GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("export")(export.command)
app.command("build-engine")(build_engine.command)
app.command("compare")(compare.command)
app.command("report")(report.command)
app.command("soak")(soak.command)
app.command("pipeline")(pipeline.command)
app.command("detect")(detect.command)
app.command("triton")(triton.command)
app.command("doctor")(doctor.command)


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
