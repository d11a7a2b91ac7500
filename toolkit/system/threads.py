"""Helper threads, and work on threads that is handed back in order."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")

MAX_WORKERS = 256
THREAD_NAME = "wtk-worker"
_LOOK_S, _MOST_LOOKS = 0.0002, 500


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    return min(8, cores())


def daemons(count: int, name: str, target: Callable[..., object], *args: object) -> list[threading.Thread]:
    threads = [threading.Thread(target=target, args=args, name=name, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    return threads


def join_briefly(threads: Iterable[threading.Thread], each_s: float = 5) -> None:
    """Safe in a finalizer, which may run on one of them, or after daemons have been frozen."""
    for thread in threads:
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(each_s)


def when_free(lock: "threading.RLock") -> "threading.RLock":
    """For `with`, where many threads want the GIL. Not for the main thread: Ctrl-C could leave it locked.

    A thread that waits inside a lock gets it first and the GIL later, and meanwhile holds up the next in
    the same way. Under load that line never clears, and each turn at the lock takes milliseconds.
    """
    for _ in range(_MOST_LOOKS):
        if lock.acquire(blocking=False):
            lock.release()
            break
        time.sleep(_LOOK_S)
    return lock


def submit(pool: ThreadPoolExecutor, work: Callable[[Item], Done], item: Item) -> Future[Done]:
    try:
        return pool.submit(work, item)
    except RuntimeError:  # a pool takes no work once the program's main thread has returned
        future: Future[Done] = Future()
    try:
        future.set_result(work(item))
    except Exception as error:
        future.set_exception(error)
    return future


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def ahead(
    work: Callable[[Item], Done], items: Iterable[Item], workers: int, window: int
) -> Generator[Future[Done], None, None]:
    """A future for each item, with at most `window` more begun. `items` is read on the caller's thread."""
    pool = ThreadPoolExecutor(workers, THREAD_NAME)
    pending: deque[Future[Done]] = deque()
    try:
        for item in items:
            pending.append(submit(pool, work, item))
            if len(pending) > window:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        # No waiting: the garbage collector may run this on one of the pool's own threads.
        pool.shutdown(wait=False, cancel_futures=True)
