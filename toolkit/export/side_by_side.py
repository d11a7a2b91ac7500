"""Exporting the input sizes in several processes at once, where the machine has room for that."""

import functools
import logging
import logging.handlers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import torch

from toolkit.errors import BadInput, CheckFailed
from toolkit.export import batch_check
from toolkit.export.assembly import Assembly, assemble
from toolkit.export.int8.calibration import Split
from toolkit.export.sizes import sizes_to_export
from toolkit.export.variant import export_variant
from toolkit.package.literals import Precision
from toolkit.package.manifest import Recipe, Variant
from toolkit.package.sizes import format_sizes
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source
from toolkit.system.progress import Progress, prefixed, silent
from toolkit.system.subprocesses import WorkerFailed, run_worker
from toolkit.system.tasks import Tasks

log = logging.getLogger(__name__)

_LEAST_THREADS, _LEAST_BYTES = 4, 6 << 30  # for each process


@dataclass(frozen=True)
class ExportJob:
    recipe: Recipe
    fingerprint: str
    precisions: tuple[Precision, ...]
    images: tuple[Path, ...]
    split: Split | None
    staging: Path  # each input size gets a folder in it, by its name


@dataclass(frozen=True)
class Exported:
    """One input size."""

    variant: Variant
    outputs: list[np.ndarray]  # the model's, for the check images
    refusal: str | None  # why it has no INT8, if that was tried
    warnings: tuple[str, ...] = ()  # a worker's, for its parent to give


def count_processes(sizes: int) -> int:
    room = torch.get_num_threads() // _LEAST_THREADS, psutil.virtual_memory().available // _LEAST_BYTES
    return max(1, min(sizes, *room))


def export_sizes(source: Source, job: ExportJob, progress: Progress) -> tuple[Assembly, list[Exported]]:
    """With the first input size's assembly. This process takes its share, and what a worker cannot do."""
    count = len(sizes_to_export(source, job.recipe))
    processes = count_processes(count)
    shares = [range(first, count, processes) for first in range(processes)]
    threads = max(1, torch.get_num_threads() // processes)
    with Tasks(silent) as tasks:
        started = {}
        for share in shares[1:]:
            work = functools.partial(_in_worker, share=share, threads=threads)
            started[share] = tasks.start(functools.partial(run_worker, work, job))
        with _on_threads(threads):
            assemblies = assemble(source, job.recipe, job.images)
            done = dict(zip(shares[0], _export(source, assemblies, shares[0], job, progress), strict=True))
        for share, future in started.items():
            progress("waiting for the other input sizes")
            try:
                results = future.result()
            except WorkerFailed as error:  # perhaps for want of memory
                log.debug("Exporting beside the others failed: %s", error)
                results = None
            done.update(zip(share, results or _export(source, assemblies, share, job, progress), strict=True))
    for text in dict.fromkeys(text for each in done.values() for text in each.warnings):
        log.warning("%s", text)
    return assemblies[0], [done[index] for index in range(count)]


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _in_worker(job: ExportJob, progress: Progress, share: range, threads: int) -> list[Exported] | None:
    """None if the model does not load as it did in the parent."""
    with _on_threads(threads):
        try:
            source = load_source(job.recipe)
        except BadInput:
            return None
        if source.fingerprint() != job.fingerprint:
            return None
        assemblies = assemble(source, job.recipe, job.images)
        # Only now, since the parent has given the warnings so far itself.
        logging.getLogger("toolkit").addHandler(kept := logging.handlers.BufferingHandler(1000))
        first, *others = _export(source, assemblies, share, job, progress)
    return [replace(first, warnings=tuple(record.getMessage() for record in kept.buffer)), *others]


def _export(
    source: Source, assemblies: Sequence[Assembly], share: range, job: ExportJob, progress: Progress
) -> list[Exported]:
    done, recipe, split = [], job.recipe, job.split
    for assembly in (assemblies[index] for index in share):
        size = format_sizes([assembly.canvas.size])
        (folder := job.staging / size).mkdir(exist_ok=True)
        told, where = (prefixed(progress, size), f"At {size}: ") if len(assemblies) > 1 else (progress, "")
        try:
            told("running the model in PyTorch")
            alone = batch_check.run_source(assembly, job.images)
            batch_check.check_source(alone)
            if source.original and not (recipe.overrules_reading or recipe.iou is not None):
                batch_check.check_original(alone, source)
            variant, refusal = export_variant(alone, job.precisions, job.images, folder, told, split)
        except CheckFailed as error:
            raise CheckFailed(f"{where}{error}") from error
        done.append(Exported(variant, alone.outputs, refusal and f"{where}{refusal}"))
        split = None if refusal else split
    return done
