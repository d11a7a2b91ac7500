"""Results to standard output; progress, notes and errors to standard error."""

import functools
import logging
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from toolkit.errors import BadInput, Unavailable, WtkError, printable, summarise
from toolkit.system.progress import Progress

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

log = logging.getLogger("toolkit")

INTERRUPTED = 130


@functools.cache
def stderr() -> "Console":
    from rich.console import Console

    # The stream itself, since export redirects sys.stderr while a library chatters.
    return Console(file=sys.stderr, markup=False, highlight=False, emoji=False)


def show(renderable: "RenderableType") -> None:
    from rich.console import Console

    width = shutil.get_terminal_size((100, 24)).columns
    console = Console(width=max(width, 100), markup=False, highlight=False, emoji=False)
    is_text = isinstance(renderable, str)
    console.print(printable(str(renderable)) if is_text else renderable, soft_wrap=is_text, crop=False)


class _Handler(logging.Handler):
    _last = ""

    def emit(self, record: logging.LogRecord) -> None:
        # Several candidates often give the same warning.
        is_repeated, self._last = record.getMessage() == self._last, record.getMessage()
        if is_repeated and record.levelno == logging.WARNING:
            return
        prefix, style = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}.get(
            record.levelno, ("", None)
        )
        stderr().print(prefix + printable(self.format(record)), style=style, soft_wrap=True)


def start_logging(verbose: bool) -> None:
    stderr.cache_clear()
    log.handlers[:] = [_Handler()]
    log.propagate = False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


@contextmanager
def explaining(verbose: bool) -> Iterator[None]:
    """Turn any failure into one message and an exit status."""
    if verbose:
        log.setLevel(logging.DEBUG)
    verbose = log.isEnabledFor(logging.DEBUG)
    try:
        yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        log.info("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None
    except WtkError as error:
        log.error("%s", error, exc_info=verbose)
        raise typer.Exit(error.exit_status) from None
    except ModuleNotFoundError as error:
        remedy = "A serving install lacks it; run this where wtk is installed with its dependencies."
        log.error("This needs %s, which is not installed. %s", error.name, remedy, exc_info=verbose)
        raise typer.Exit(Unavailable.exit_status) from None
    except OSError as error:
        log.error("%s. Check the path, its permissions and the free space.", error, exc_info=verbose)
        raise typer.Exit(BadInput.exit_status) from None
    except Exception as error:
        log.error("%s. wtk did not expect this; --verbose shows where.", summarise(error), exc_info=verbose)
        raise typer.Exit(WtkError.exit_status) from None


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A live bar on a terminal. In a log, a line at most every ten seconds."""
    console = stderr()
    if not console.is_terminal:
        yield _line_printer(console)
        return
    from rich import progress as rich

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TimeElapsedColumn(),
    )
    with rich.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)

        def update(label: str, fraction: float | None = None) -> None:
            bar.tasks[0].total = None if fraction is None else 1
            bar.update(task, description=printable(label), completed=min(fraction or 0, 0.999))

        yield update


def _line_printer(console: "Console") -> Progress:
    printed_at, printed = -1e9, ""

    def update(label: str, fraction: float | None = None) -> None:
        nonlocal printed_at, printed
        line = label if fraction is None else f"{label} ({fraction:.0%})"
        if line != printed and time.monotonic() - printed_at > 10:
            console.print(f"{printable(line)} ...", soft_wrap=True)
            printed_at, printed = time.monotonic(), line

    return update
