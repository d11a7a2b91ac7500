"""Compiling TensorRT-RTX's kernels in several processes. In one, it takes the batch sizes in turn.

A profile has the same kernels in any engine, and a kernel cache serves any engine. So each process builds a
small engine of its own. That need not wait for the whole one, nor compile its first profile as well.
"""

import functools
import logging
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from toolkit.engine.build_worker import BuildJob, compile_plan
from toolkit.errors import WtkError
from toolkit.package.batches import format_batches
from toolkit.package.folder import Package, describe
from toolkit.package.manifest import Compilation
from toolkit.runtime.backends.trt import TrtBackend
from toolkit.runtime.choice import Choice
from toolkit.runtime.engines import exact_sizes, profile_of
from toolkit.runtime.loading import open_backend
from toolkit.system.progress import Progress, silent
from toolkit.system.subprocesses import run_worker
from toolkit.system.tasks import WorkerGroup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelJob:
    package: Package  # holds the whole engine's record and its input size alone
    build: BuildJob  # the whole engine's
    sizes: tuple[int, ...]
    cache: Path  # where their kernels go


@dataclass(frozen=True)
class Compiled:
    caches: tuple[Path, ...]  # TensorRT-RTX merges them as it reads them
    compilation: Compilation


def compile_kernels(job: KernelJob, progress: Progress) -> None:
    os.nice(5)  # the whole engine's build is one long thread, and must not wait for these
    (variant,) = job.package.manifest.variants
    (whole,) = variant.engines
    profiles = tuple(whole.profiles[at] for at in sorted({profile_of(whole, size) for size in job.sizes}))
    plan = job.cache.with_suffix(".engine")
    compile_plan(replace(job.build, profiles=profiles, plan=plan), progress)
    part = whole.model_copy(update={"plan": describe(plan), "profiles": profiles, "batches": job.sizes})
    choice = Choice("trt", part.precision, "cuda", job.sizes[-1])
    runner = open_backend(job.package.only(variant.with_engines([part])), choice, silent, False).at(0)
    plan.unlink()
    runner.prepare(job.sizes, lambda label, fraction=None: progress("compiling kernels", fraction))
    assert isinstance(runner, TrtBackend)
    job.cache.write_bytes(runner.kernels() or b"")


def compile_in_parts(
    package: Package, build: BuildJob, processes: int, patience_s: float | None, progress: Progress
) -> Compiled:
    """The engine's first start compiles whatever a failure here leaves."""
    sizes, started = exact_sizes(package.manifest.variants[0].engines[0]), time.monotonic()
    jobs = [
        KernelJob(package, build, tuple(part.tolist()), package.folder / f"part-{at}.kernels")
        for at, part in enumerate(np.array_split(sizes, min(processes, len(sizes))))
    ]
    caches = []
    with WorkerGroup(progress) as tasks:
        works = (functools.partial(run_worker, compile_kernels, job, patience_s=patience_s) for job in jobs)
        for job, future in zip(jobs, list(map(tasks.start, works)), strict=True):
            try:
                future.result()
                caches.append(job.cache)
            except WtkError as error:
                log.info(
                    "The kernels for batch %s will be compiled later: %s", format_batches(job.sizes), error
                )
    seconds = round(time.monotonic() - started, 2)
    return Compiled(tuple(caches), Compilation(seconds=seconds, processes=max(1, len(caches))))
