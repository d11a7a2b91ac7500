"""The worker that produces the results which every row is matched against."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.accuracy.matching import Agreement, found_again
from toolkit.compare.baselines import open_plain, open_source
from toolkit.compare.worker import CompareJob, detect_all
from toolkit.errors import Unavailable, WtkError, summarise
from toolkit.images.decoding import upright_size
from toolkit.measure import inputs
from toolkit.package.folder import Package
from toolkit.package.literals import Precision
from toolkit.package.manifest import Manifest
from toolkit.package.origins import located
from toolkit.package.precisions import widest_first
from toolkit.records.schema import SourceRun
from toolkit.runtime.detections import Detections
from toolkit.runtime.loading import as_detector
from toolkit.runtime.tasks import task_of
from toolkit.system.privacy import shareable
from toolkit.system.progress import Progress, silent

if TYPE_CHECKING:
    from toolkit.sources.source import Source

NO_REFERENCE = "no reference"


@dataclass(frozen=True)
class Reference:
    name: str  # what ran, in words
    from_source: bool  # the user's own model can still be run
    results: Path | None
    source: SourceRun | None = None
    source_results: Path | None = None
    source_failure: str | None = None  # why the model's own library did not run


def produce_reference(job: CompareJob, progress: Progress) -> Reference:
    package, choice = job.open(), replace(job.choice, max_batch=1)
    manifest, source = package.manifest, None
    progress("loading")
    has_torch, has_boxes = importlib.util.find_spec("torch"), task_of(manifest.head).has_boxes
    if has_torch and manifest.proven_batches:  # or else the package is the user's own file, as it came
        source = _unchanged_source(package)
    if has_torch and manifest.has_torch:
        import torch

        # cuDNN rounds FP32 to TF32 by default.
        torch.backends.cudnn.allow_tf32 = False
        device = choice.device if torch.cuda.is_available() else "cpu"
        choice, name = replace(choice, backend="torch", precision="fp32", device=device), "PyTorch FP32"
    else:
        precision = "fp32" if source else _own_precision(manifest)
        choice = replace(choice, backend="ort", precision=precision, device="cpu")
        name = f"{manifest.recipe.model} in ONNX Runtime" if source else f"ONNX Runtime {precision.upper()}"
        name = shareable(f"{name} on the CPU")
    runner = (
        open_source(source, package, choice, silent) if source else open_plain(package, choice, silent, False)
    )
    with as_detector(runner, package, choice) as detector:
        items = inputs.items(manifest, job.images)
        found = detect_all(detector, items, [1], job.weakest, progress, **job.tile_options)
        inputs.write_results(job.results, found)
    reference = Reference(name, bool(source and manifest.has_torch), job.results)
    if not has_boxes or job.tile_options or (source and not source.library):
        return reference
    if not (source and source.library):
        return replace(reference, source_failure="the model is gone, has changed or cannot be loaded here.")
    if manifest.recipe.overrules_reading:
        return replace(
            reference,
            source_failure="it was exported with flags that change how it is fed or read.",
        )
    results = job.results.with_name("source")
    try:
        run = _run_library(source, manifest, job, choice.device, results, progress)
    except Exception as error:
        return replace(reference, source_failure=f"{source.library.name} fails on it: {summarise(error)}")
    return replace(reference, source=run, source_results=results)


def _own_precision(manifest: Manifest) -> Precision:
    """That of the graph which is the model itself. One that wtk narrowed cannot be its own reference."""
    widest = widest_first(manifest.precisions)[0]
    if manifest.proven_batches and (widest == "fp16" or (widest == "int8" and manifest.calibration)):
        raise Unavailable(
            f"{manifest.recipe.model} is gone, has changed or cannot be loaded here, and the package has no "
            "FP32 graph. Give wtk compare the model itself, or export with --precision fp32,fp16."
        )
    return widest


def _unchanged_source(package: Package) -> "Source | None":
    from toolkit.export.freshness import is_exported_model
    from toolkit.sources.loading import load_source

    try:
        source = load_source(recipe := located(package.manifest))
        return source if is_exported_model(source, recipe, package) else None
    except WtkError:
        return None


def _run_library(
    source: "Source", manifest: Manifest, job: CompareJob, device: str, results: Path, progress: Progress
) -> SourceRun:
    from toolkit.export.library_check import library_results
    from toolkit.export.sizes import better_flags

    assert source.library
    paths, total = list(map(Path, job.images)), Agreement()
    flags = better_flags(source, manifest.recipe, manifest.sizes, paths)
    source.module.to(device)
    found = library_results(source, manifest.recipe, paths, device, progress)
    inputs.write_results(results, (each.take(each.scores >= job.weakest) for each in found))
    sides = (inputs.read_results(each, manifest) for each in (results, job.results))
    for path, theirs, ours in zip(paths, *sides, strict=True):
        assert isinstance(theirs, Detections) and isinstance(ours, Detections)
        total += found_again(theirs, ours, *upright_size(path), job.threshold)
    return SourceRun(library=source.library.name, boxes=total.total, matched=total.paired, better_flags=flags)
