"""The table of a watch's sources."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.live import Live
from rich.table import Table
from rich.text import Text

from toolkit.cli.common import console
from toolkit.errors import printable
from toolkit.records.formatting import number
from toolkit.system.threads import daemons

if TYPE_CHECKING:
    from toolkit.runtime.cameras.watch import Watch

_MOST_ROWS = 20
_LOG_EVERY_S = 10
# Those that need attention come first, where not all fit.
_STYLES = {"failed": "red", "reconnecting": "yellow", "live": "green", "playing": "green"}


def table(watch: "Watch") -> Table:
    most = max(1, min(_MOST_ROWS, console.stderr().height - 3))
    shown = list(stats := watch.stats())
    result = Table("Source", "State", box=None, pad_edge=False, caption_justify="left")
    for header in "Frames", "Dropped", "Reconnections", "Latency, ms", "p99":
        result.add_column(header, justify="right")
    if len(shown) > most:
        urgency = {state: place for place, state in enumerate(_STYLES)}
        shown.sort(key=lambda name: urgency.get(stats[name].state, len(urgency)))
        others = Counter(stats[name].state for name in shown[most:])
        result.caption = "And " + ", ".join(f"{count:,} {state}" for state, count in others.items())
    for name in shown[:most]:
        each = stats[name]
        result.add_row(
            Text(printable(str(name))),
            Text(each.state, _STYLES.get(each.state, "")),
            *(f"{count:,}" for count in (each.done, each.dropped, each.reconnections)),
            number(each.latency_ms),
            number(each.latency_p99_ms),
        )
    return result


@contextmanager
def showing(watch: "Watch") -> Iterator[None]:
    """Live on a terminal. In a log, every ten seconds. The last one stays."""
    stderr, is_over = console.stderr(), threading.Event()

    def log_until_over() -> None:
        while not is_over.wait(_LOG_EVERY_S):
            stderr.print(table(watch))

    if not stderr.is_terminal:
        daemons(1, "wtk-table", log_until_over)
    try:
        with Live(
            console=stderr,
            get_renderable=lambda: table(watch),
            refresh_per_second=2,
            auto_refresh=stderr.is_terminal,
            transient=True,
            redirect_stdout=False,
        ):
            yield
    finally:
        is_over.set()
        stderr.print(table(watch))
