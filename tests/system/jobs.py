"""Workers that fail in each of the ways that a backend can."""

import os
import subprocess
import sys
import time

from toolkit.errors import BadInput


def echo(job, progress):
    print("a library's chatter")
    progress("halfway", 0.5)
    return job["value"]


def crash(job, progress):
    progress("loading")
    print("last words", flush=True)
    os.abort()


def killed(job, progress):
    os.kill(os.getpid(), 9)


def exhaust(job, progress):
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def refuse(job, progress):
    raise BadInput("Cause. Remedy.")


def hang(job, progress):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    progress(f"{os.getpid()} {child.pid}")
    time.sleep(600)
