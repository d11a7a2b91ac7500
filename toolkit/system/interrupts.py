"""Ctrl-C as the ordinary end of a loop that has no other."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

Item = TypeVar("Item")


@contextmanager
def until_interrupted(items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """The same items, which end at Ctrl-C or SIGTERM. The loop's body finishes the one that it has.

    Before the first item, and the second time, the signal raises `KeyboardInterrupt` as usual.
    """
    is_asked = is_in_body = False

    def handle(*_: object) -> None:
        nonlocal is_asked
        was_asked, is_asked = is_asked, True
        if was_asked or not is_in_body:
            raise KeyboardInterrupt

    def given() -> Iterator[Item]:
        nonlocal is_in_body
        has_begun = False
        try:
            for item in items:
                has_begun = is_in_body = True
                yield item
                is_in_body = False
                if is_asked:
                    return
        except KeyboardInterrupt:
            if not has_begun:
                raise

    with ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:
            if (
                signal.getsignal(number) is signal.default_int_handler
            ):  # and not ignored, as in a background job
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield given()
