"""Run a function in a fresh process, so that a crash, a hang or a cold cache stays its own."""

import importlib
import inspect
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from toolkit import errors
from toolkit.system.progress import Progress, silent

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = ("out of memory", "outofmemory", "out_of_memory", "memoryerror", "failed to allocate")


class WorkerFailed(errors.WtkError):
    """The process crashed, hung or ran out of memory."""


def run_worker(
    target: str,
    job: Mapping[str, Any],
    *,
    patience_s: float | None = None,
    progress: Progress = silent,
    env: Mapping[str, str] | None = None,
    receive: Callable[[Any], None] | None = None,
) -> Any:
    """Return `module:function(job, progress)` from a new process. `job` and the result are JSON.

    The job gains `spawned_at` and `booted_at`, on `time.monotonic`. A worker that reports no progress for
    `patience_s` is stopped. No process outlives this call. If the function is a generator, `receive` gets
    each item as it comes, so a failure or Ctrl-C loses none of the earlier ones.
    """
    # This very copy of wtk; -P keeps the working folder from shadowing a library.
    start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    start += "from toolkit.system.subprocesses import serve; serve()"
    with tempfile.TemporaryFile() as output:
        spawned_at = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env={**os.environ, **(env or {})},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which then cleans up
        )
        assert process.stdin and process.stdout
        try:
            request = {"target": target, "job": {**job, "spawned_at": spawned_at}}
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return _follow(process, output, patience_s, progress, receive)
        finally:
            _kill(process)
            if log.isEnabledFor(logging.DEBUG) and (text := _read(output)):
                log.debug("%s printed:\n%s", target, text)


def _follow(
    process: subprocess.Popen,
    output: IO[bytes],
    patience_s: float | None,
    progress: Progress,
    receive: Callable[[Any], None] | None,
) -> Any:
    events: queue.SimpleQueue[dict | None] = queue.SimpleQueue()
    threading.Thread(target=_relay, args=(process.stdout, events), daemon=True).start()
    doing = "starting"
    while True:
        try:
            event = events.get(timeout=patience_s)
        except queue.Empty:
            raise WorkerFailed(
                f"hung: no progress for {patience_s:g} s while {doing}. If it is only slow, raise --timeout."
            ) from None
        if event is None:
            raise WorkerFailed(_death(process.wait(), doing, _read(output)))
        if "result" in event:
            return event["result"]
        if "error" in event:
            raise getattr(errors, event["kind"], WorkerFailed)(event["error"])
        if "item" in event:
            assert receive
            receive(event["item"])
        else:
            doing = event["label"]
            progress(doing, event["fraction"])


def _relay(pipe: IO[bytes], events: queue.SimpleQueue) -> None:
    with pipe:
        for line in pipe:
            if line.startswith(b'{"') and line.endswith(b"\n"):
                events.put(json.loads(line))
    events.put(None)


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
        process.stdin.close()


def _die_with_parent() -> None:
    """Covers a parent that is killed outright, and so cannot clean up."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(1, int(signal.SIGKILL))  # PR_SET_PDEATHSIG: works even if the GIL is stuck
    else:
        threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()


def serve() -> None:
    """The worker's side of `run_worker`."""
    request = json.loads(sys.stdin.buffer.readline())
    request["job"]["booted_at"] = time.monotonic()
    _die_with_parent()
    # Libraries print to standard output; the events need a channel of their own.
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    lock = threading.Lock()

    def send(**event: Any) -> None:
        with lock:
            print(json.dumps(event), file=channel, flush=True)

    def progress(label: str, fraction: float | None = None) -> None:
        send(label=label, fraction=fraction)

    try:
        module, name = request["target"].split(":")
        result = getattr(importlib.import_module(module), name)(request["job"], progress)
        if inspect.isgenerator(result):
            for item in result:
                send(item=item)
            result = None
        send(result=result)
    except Exception as error:
        traceback.print_exc()
        known = isinstance(error, errors.WtkError)
        message = str(error) if known else errors.summarise(error)
        if any(words in f"{type(error).__name__} {error}".lower() for words in _OUT_OF_MEMORY):
            message = f"out of memory ({message}). Try smaller batch sizes, or free the GPU."
        send(kind=type(error).__name__ if known else "WorkerFailed", error=message)
