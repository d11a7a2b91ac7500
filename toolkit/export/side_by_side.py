"""Exporting the input sizes in several processes at once, where the machine has room for that."""

import functools
import logging
import logging.handlers
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import torch

from toolkit.errors import CheckFailed, WtkError
from toolkit.export import batch_check
from toolkit.export.assembly import Assembly, assemble
from toolkit.export.cut_check import check_cut
from toolkit.export.int8.calibration import Split
from toolkit.export.sizes import sizes_to_export
from toolkit.export.variant import export_variant
from toolkit.package.literals import Precision
from toolkit.package.manifest import Recipe, Variant
from toolkit.package.sizes import format_sizes
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source
from toolkit.sources.spec import classify
from toolkit.system.progress import Progress, prefixed, silent
from toolkit.system.subprocesses import WorkerFailed, ask_parent, run_worker
from toolkit.system.tasks import WorkerGroup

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
    is_saturated: bool
    warnings: tuple[str, ...] = ()  # a worker's, for its parent to give


@dataclass(frozen=True)
class _Share:
    job: ExportJob
    sizes: range  # their indices
    threads: int


def count_processes(sizes: int) -> int:
    room = torch.get_num_threads() // _LEAST_THREADS, psutil.virtual_memory().available // _LEAST_BYTES
    return max(1, min(sizes, *room))


class SideBySide(WorkerGroup):
    """This process and its workers. A worker loads the model, and then waits to be told its share."""

    def __init__(self, recipe: Recipe) -> None:
        """Loading takes a quarter of an export, so the workers that are likely to be needed begin it now."""
        super().__init__(silent)
        self._recipe = recipe
        self._workers: list[tuple[Future[_Share], Future[list[Exported] | None]]] = []
        likely = len(recipe.sizes) or (2 if classify(recipe.model) == "huggingface" else 1)
        self._hire(count_processes(likely) - 1)

    def _hire(self, count: int) -> None:
        while len(self._workers) < count:
            share: Future[_Share] = Future()
            work = functools.partial(run_worker, _in_worker, self._recipe, answer=share.result)
            self._workers.append((share, self.start(work)))

    def export(self, source: Source, job: ExportJob, progress: Progress) -> tuple[Assembly, list[Exported]]:
        """With the first input size's assembly. This process takes a share, and what a worker cannot do."""
        count = len(sizes_to_export(source, job.recipe))
        processes = count_processes(count)
        threads = max(1, torch.get_num_threads() // processes)
        own, *others = (_Share(job, range(first, count, processes), threads) for first in range(processes))
        self._hire(len(others))
        for share, (told, _) in zip(others, self._workers, strict=False):
            told.set_result(share)
        with _on_threads(threads):
            assemblies = assemble(source, job.recipe, job.images)
            done = dict(zip(own.sizes, _export(source, assemblies, own, progress), strict=True))
        for share, (_, future) in zip(others, self._workers, strict=False):
            progress("waiting for the other input sizes")
            try:
                results = future.result()
            except WorkerFailed as error:  # perhaps for want of memory
                log.debug("Exporting beside the others failed: %s", error)
                results = None
            done.update(
                zip(share.sizes, results or _export(source, assemblies, share, progress), strict=True)
            )
        for text in dict.fromkeys(text for each in done.values() for text in each.warnings):
            log.warning("%s", text)
        return assemblies[0], [done[index] for index in range(count)]

    def __exit__(self, *exception: object) -> None:
        for share, _ in self._workers:
            share.cancel()
        super().__exit__(*exception)


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _in_worker(recipe: Recipe, progress: Progress) -> list[Exported] | None:
    """None if the model does not load as it did in the parent."""
    try:
        source = load_source(recipe)
    except WtkError:
        return None
    fingerprint = source.fingerprint()
    share: _Share = ask_parent()
    if fingerprint != share.job.fingerprint:
        return None
    with _on_threads(share.threads):
        assemblies = assemble(source, share.job.recipe, share.job.images)
        # Only now, since the parent has given the warnings so far itself.
        logging.getLogger("toolkit").addHandler(kept := logging.handlers.BufferingHandler(1000))
        first, *others = _export(source, assemblies, share, progress)
    return [replace(first, warnings=tuple(record.getMessage() for record in kept.buffer)), *others]


def _export(
    source: Source, assemblies: Sequence[Assembly], share: _Share, progress: Progress
) -> list[Exported]:
    done, job, recipe, split = [], share.job, share.job.recipe, share.job.split
    for assembly in (assemblies[index] for index in share.sizes):
        size = format_sizes([assembly.canvas.size])
        (folder := job.staging / size).mkdir(exist_ok=True)
        told, where = (prefixed(progress, size), f"At {size}: ") if len(assemblies) > 1 else (progress, "")
        try:
            told("running the model in PyTorch")
            alone = batch_check.run_source(assembly, job.images)
            batch_check.check_room(alone)
            batch_check.check_source(alone)
            if source.original and not (recipe.overrules_reading or recipe.iou is not None):
                batch_check.check_original(alone, source)
            if source.cut and assembly.pipeline.decoder:
                check_cut(alone, source)
            variant, refusal = export_variant(alone, job.precisions, job.images, folder, told, split)
        except CheckFailed as error:
            raise CheckFailed(f"{where}{error}") from error
        done.append(Exported(variant, alone.outputs, refusal and f"{where}{refusal}", alone.is_saturated))
        split = None if refusal else split
    return done
