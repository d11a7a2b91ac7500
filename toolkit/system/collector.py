"""Keeping the pauses of Python's garbage collector short."""

import gc
from collections.abc import Callable

_PYTHONS_OWN = 5000  # objects. Some releases freeze a few hundred as they start.


def freeze_heap() -> Callable[[], None] | None:
    """Have full collections pass over what exists now. Returns the undoing, unless the program did it first.

    Thousands of frames a second bring on a full collection every few seconds, and with all the libraries'
    objects each stops every thread for tens of milliseconds.
    """
    if gc.get_freeze_count() > _PYTHONS_OWN:
        return None
    gc.freeze()
    return gc.unfreeze
