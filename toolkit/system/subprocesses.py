"""Run a function in a fresh process, so that a crash, a hang or a cold cache stays its own."""

import functools
import logging
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from toolkit import errors
from toolkit.system.progress import Progress, silent

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = ("out of memory", "outofmemory", "out_of_memory", "memoryerror", "failed to allocate")
_GREETING = b"wtk worker\n"

JobRecord = TypeVar("JobRecord")
ResultRecord = TypeVar("ResultRecord")
_Event = tuple[str, Any]


class WorkerFailed(errors.WtkError):
    """The process crashed, hung or ran out of memory."""


@dataclass
class Birth:
    """When a worker was spawned, and when its Python had started, on `time.monotonic`."""

    spawned_at: float = 0
    booted_at: float = 0


birth = Birth()  # of this process, if it is a worker
# Ctrl-C reaches only the main thread. Another thread's worker ends once one of these is set.
STOPS: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


def run_worker(
    work: Callable[[JobRecord, Progress], ResultRecord],
    job: JobRecord,
    progress: Progress = silent,
    patience_s: float | None = None,
    env: Mapping[str, str] | None = None,
    answer: Callable[[], object] = tuple,
) -> ResultRecord:
    """Return `work(job, progress)` from a new process, which is stopped after `patience_s` of silence.

    `answer` gives the result of the worker's `ask_parent`, and may take any time.
    """
    results: list[ResultRecord] = []
    follow_worker(functools.partial(_once, work), job, results.append, progress, patience_s, env, answer)
    return results[0]


def _once(
    work: Callable[[JobRecord, Progress], ResultRecord], job: JobRecord, progress: Progress
) -> Iterator[ResultRecord]:
    yield work(job, progress)


def follow_worker(
    work: Callable[[JobRecord, Progress], Iterator[ResultRecord]],
    job: JobRecord,
    receive: Callable[[ResultRecord], object],
    progress: Progress = silent,
    patience_s: float | None = None,
    env: Mapping[str, str] | None = None,
    answer: Callable[[], object] = tuple,
) -> None:
    """`receive` gets each result as it comes, so a failure or Ctrl-C loses none of the earlier ones."""
    # This very copy of wtk; -P keeps the working folder from shadowing a library.
    start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    start += f"from {__name__} import serve; serve({time.monotonic()})"
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env={**os.environ, **(env or {})},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then cleans up
        )
        assert process.stdin and process.stdout
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(process.stdout, events), daemon=True).start()
        doing = "starting"
        try:
            _tell(process.stdin, (work, job))
            while True:
                match _next_event(events, patience_s):
                    case "question", _:
                        _tell(process.stdin, answer())
                    case "progress", (doing, fraction):
                        progress(doing, fraction)
                    case "result", result:
                        receive(result)
                    case "error", error:
                        raise error
                    case "died", _:
                        raise WorkerFailed(_death(process.wait(), doing, _read(output)))
                    case _:
                        return
        except queue.Empty:
            raise WorkerFailed(
                f"hung: no progress for {patience_s:g} s while {doing}. If it is only slow, raise --timeout."
            ) from None
        finally:
            _kill(process)
            if log.isEnabledFor(logging.DEBUG) and (text := _read(output)):
                log.debug("The worker printed:\n%s", text)


def _tell(pipe: IO[bytes], message: object) -> None:
    with suppress(BrokenPipeError):  # its death is an event
        pipe.write(pickle.dumps(message))
        pipe.flush()


def _next_event(events: queue.SimpleQueue[_Event], patience_s: float | None) -> _Event:
    deadline = time.monotonic() + (patience_s or math.inf)
    while not any(stop.is_set() for stop in STOPS.get()):
        with suppress(queue.Empty):
            return events.get(timeout=0.1)
        if time.monotonic() > deadline:
            raise queue.Empty
    raise CancelledError


def _relay(pipe: IO[bytes], events: queue.SimpleQueue[_Event]) -> None:
    try:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            # Python's start-up hooks may print before the worker takes the pipe.
            next((line for line in pipe if line.endswith(_GREETING)), None)
            while True:
                events.put(pickle.load(pipe))
    finally:
        events.put(("died", None))


def _read(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace").strip()


def _death(status: int, doing: str, output: str) -> str:
    how = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
    if how == "SIGKILL":
        return f"killed (SIGKILL) while {doing}, most likely out of memory. Try smaller batch sizes."
    last = f" It last printed: {output.splitlines()[-1][:300]}" if output else ""
    return f"crashed ({how}) while {doing}; --verbose shows its output.{last}"


def _kill(process: subprocess.Popen) -> None:
    try:
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    except (ProcessLookupError, PermissionError):
        pass
    process.wait()
    if process.stdin:
        with suppress(BrokenPipeError):
            process.stdin.close()


def _die_with_parent() -> None:
    """Covers a parent that is killed outright, and so cannot clean up."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(1, int(signal.SIGKILL))  # PR_SET_PDEATHSIG: works even if the GIL is stuck
    else:
        threading.Thread(target=_watch_parent, args=(os.getppid(),), daemon=True).start()


def _watch_parent(pid: int) -> None:
    while os.getppid() == pid:
        time.sleep(0.2)
    os._exit(1)


@functools.cache
def _sender() -> Callable[[str, object], None]:
    # Libraries print to standard output; the events need a channel of their own.
    channel, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)
    channel.write(_GREETING)

    def send(*event: object) -> None:
        with lock:
            channel.write(pickle.dumps(event))
            channel.flush()

    return send


def ask_parent() -> Any:
    """In a worker, wait for what `answer` gives."""
    _sender()("question", None)
    return pickle.load(sys.stdin.buffer)


def serve(spawned_at: float) -> None:
    """The worker's side of `follow_worker`."""
    birth.spawned_at, birth.booted_at = spawned_at, time.monotonic()
    send = _sender()
    try:
        work, job = pickle.load(sys.stdin.buffer)
        _die_with_parent()
        for result in work(job, lambda label, fraction=None: send("progress", (label, fraction))):
            send("result", result)
        send("done", None)
    except Exception as error:
        traceback.print_exc()
        message = str(error) if isinstance(error, errors.WtkError) else errors.summarise(error)
        if any(words in f"{type(error).__name__} {error}".lower() for words in _OUT_OF_MEMORY):
            message = f"out of memory ({message}). Try smaller batch sizes, or free the GPU."
        send("error", (type(error) if type(error).__module__ == errors.__name__ else WorkerFailed)(message))
