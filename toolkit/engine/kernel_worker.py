"""Compiling TensorRT-RTX's kernels in several processes. In one, it takes the batch sizes in turn."""

import functools
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.errors import WtkError
from toolkit.package.folder import Package
from toolkit.package.manifest import Compilation
from toolkit.runtime.backends.trt import TrtBackend
from toolkit.runtime.choice import Choice
from toolkit.runtime.engines import exact_sizes
from toolkit.runtime.loading import open_backend
from toolkit.system.progress import Progress, silent
from toolkit.system.subprocesses import run_worker
from toolkit.system.tasks import Tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelJob:
    package: Package  # holds the new engine and its input size alone
    sizes: tuple[int, ...]
    cache: Path  # where their kernels go


def compile_kernels(job: KernelJob, progress: Progress) -> None:
    (engine,) = job.package.manifest.variants[0].engines
    runner = open_backend(
        job.package, Choice("trt", engine.precision, "cuda", job.sizes[-1]), silent, False
    ).at(0)
    runner.prepare(job.sizes, lambda label, fraction=None: progress("compiling kernels", fraction))
    assert isinstance(runner, TrtBackend)
    job.cache.write_bytes(runner.kernels() or b"")


def compile_in_parts(
    package: Package, processes: int, progress: Progress, patience_s: float | None
) -> tuple[tuple[Path, ...], Compilation]:
    """The caches, which TensorRT-RTX merges as it reads them. The check compiles what a failure leaves."""
    (engine,), started = package.manifest.variants[0].engines, time.monotonic()
    # Every context sets up the first profile before any other, so its size needs no process of its own.
    sizes = [size for size in exact_sizes(engine) if size != engine.profiles[0].opt] or exact_sizes(engine)
    jobs = [
        KernelJob(package, tuple(part.tolist()), package.folder / f"kernels-{at}")
        for at, part in enumerate(np.array_split(sizes, min(processes, len(sizes))))
    ]
    caches = []
    with Tasks(progress) as tasks:
        works = (functools.partial(run_worker, compile_kernels, job, patience_s=patience_s) for job in jobs)
        for job, future in zip(jobs, list(map(tasks.start, works)), strict=True):
            try:
                future.result()
                caches.append(job.cache)
            except WtkError as error:
                log.debug("Compiling batch sizes %s on their own failed: %s", job.sizes, error)
    return tuple(caches), Compilation(seconds=round(time.monotonic() - started, 2), processes=len(jobs))
