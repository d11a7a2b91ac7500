"""Keeping many threads that wake often on one core.

PyAV gives up the GIL five times for each packet. Spread over the cores, cameras' threads take it from each
other at every one of those, which costs more than their work. On one core, and without the right to
interrupt, each finishes its packet first.
"""

import os
import random
import time
from collections.abc import Generator, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")

_LOOK_S = 2
_MOST_WAITING = 0.25  # of a thread's time, for that core


def some_core() -> int | None:
    """Any, so that several processes seldom take the same. None where threads cannot be placed."""
    return (
        random.SystemRandom().choice(sorted(os.sched_getaffinity(0))) if hasattr(os, "SCHED_BATCH") else None
    )


def on_core(items: Iterable[Item], core: int | None) -> Generator[Item, None, None]:
    """This thread stays on `core` while it takes them, until that is so busy that it could fall behind."""
    remaining = iter(items)
    with ExitStack() as placed:
        if core is not None and _place(core, placed):
            looked, waited_s = time.monotonic(), _waited_s()
            for item in remaining:
                yield item
                if (seconds := time.monotonic() - looked) > _LOOK_S:
                    looked, before_s, waited_s = looked + seconds, waited_s, _waited_s()
                    if waited_s - before_s > _MOST_WAITING * seconds:
                        break
    yield from remaining


def _place(core: int, undoing: ExitStack) -> bool:
    """A sandbox may refuse, and a policy that the user has set stays."""
    with suppress(OSError):
        _waited_s()  # without that, nothing would tell when to leave
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            allowed = os.sched_getaffinity(0)
            os.sched_setaffinity(0, [core])
            undoing.callback(os.sched_setaffinity, 0, allowed)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undoing.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
            return True
    undoing.close()
    return False


def _waited_s() -> float:
    """How long this thread has been ready to run, and not run."""
    return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
