"""`wtk export`: export and check each input size, and only then write the package."""

import logging
from collections.abc import Sequence
from pathlib import Path

from toolkit.accuracy.matching import THRESHOLD
from toolkit.errors import BadInput, CheckFailed
from toolkit.export import batch_check
from toolkit.export.assembly import assemble, check_paths
from toolkit.export.freshness import is_exported_model
from toolkit.export.int8.calibration import ENOUGH, Split, split_images
from toolkit.export.library_check import warn_of_loss
from toolkit.export.passes.shared_weights import share_weights
from toolkit.export.preview import write_preview
from toolkit.export.sizes import choose_sizes
from toolkit.export.variant import export_variant
from toolkit.images.finding import ImageSource, find_images
from toolkit.package.folder import (
    Package,
    commit,
    describe,
    editing,
    existing_package,
    file_name,
    refuse_foreign,
)
from toolkit.package.literals import Precision
from toolkit.package.manifest import Artifact, Manifest, Recipe, Variant
from toolkit.package.precisions import DEFAULTS, graphs_to_write, widest_first
from toolkit.package.sizes import format_sizes
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source
from toolkit.system import versions
from toolkit.system.progress import Progress, prefixed, silent

log = logging.getLogger(__name__)


def export(
    recipe: Recipe,
    folder: Path,
    precisions: Sequence[Precision] = (),
    images: ImageSource = None,
    progress: Progress = silent,
    reuse: bool = False,
    auto_size: bool = False,
) -> Package:
    """With `reuse`, a package that already holds this very model is returned as it is."""
    with editing(folder) as staging:
        progress("loading the model")
        source = load_source(recipe)
        asked = graphs_to_write(recipe.model, precisions, "int8" if source.quantization else "fp32")
        calibrates = "int8" in asked and not source.quantization
        # FP32 is what INT8 is held against, and what remains if that fails.
        precisions = widest_first(["fp32", *asked] if calibrates else asked or DEFAULTS)
        refuse_foreign(folder, [f"model.{precision}.onnx" for precision in precisions])
        if auto_size:
            recipe = recipe.at_sizes(choose_sizes(source, recipe, find_images(images)))
            log.info("--size auto chose %s.", format_sizes(recipe.sizes))
        before = existing_package(folder)
        if reuse and before:
            if _can_reuse(before, recipe, source, asked):
                return before
            precisions = _with_earlier(precisions, before, source)
        split = split_images(images) if calibrates else None
        if split and (count := len(split.calibrating) + len(split.held_out)) < ENOUGH:
            log.warning(
                "INT8 has only %d different images to calibrate and check on. Give %d or more.", count, ENOUGH
            )
        parts, refusal = _export(source, recipe, precisions, images, staging, progress, split)
        if refusal and before and (set(asked) == {"int8"} or before.manifest.calibration):
            raise CheckFailed(f"{refusal} {folder} stays as it was.")
        package = commit(folder, _with_engines(parts, before), staging)
        write_preview(package, check_paths(images))
        if refusal:
            raise CheckFailed(f"{refusal} {folder} has only {' and '.join(package.manifest.graphs)}.")
        return package


def _can_reuse(package: Package, recipe: Recipe, source: Source, asked: Sequence[Precision]) -> bool:
    """The images at hand may be for validation, so they never replace a calibration that still holds."""
    manifest = package.manifest
    missing = set(asked or ([] if manifest.calibration else DEFAULTS)) - set(manifest.graphs)
    if (
        manifest.recipe != recipe
        or (missing and not manifest.calibration)
        or any(package.damage(artifact) for artifact in manifest.without_engines().artifacts())
        or not is_exported_model(source, package)
    ):
        return False
    if missing:
        raise BadInput(
            f"{package.folder} has no {min(missing)} graph, and exporting again here would replace its INT8. "
            "Run wtk export with every precision and the images to calibrate on."
        )
    kept = " INT8 keeps its calibration; wtk export makes a new one." * bool(manifest.calibration)
    log.info("The export in %s is up to date.%s", package.folder, kept)
    return True


def _with_earlier(precisions: Sequence[Precision], before: Package, source: Source) -> Sequence[Precision]:
    """A step that only refreshes must not drop a graph. INT8 it cannot make again without being asked."""
    if before.manifest.calibration and "int8" not in precisions:
        log.warning(
            "The int8 graph in %s is out of date, and is dropped. Add int8 to --precision to make it again.",
            before.folder,
        )
    earlier = [each for each in before.manifest.graphs if each in DEFAULTS and not source.quantization]
    return [*precisions, *earlier]


def _with_engines(parts: Sequence[Manifest], before: Package | None) -> Manifest:
    """Earlier engines stay on record: their ONNX hash tells whether they still hold."""
    first, *further = before.manifest.split() if before else [parts[0]]
    by_size = {each.sizes: each.engines for each in further}
    engines = [first.engines, *(by_size.get(each.sizes, ()) for each in parts[1:])]
    return Manifest.join([part.model_copy(update={"engines": engines[at]}) for at, part in enumerate(parts)])


def _export(
    source: Source,
    recipe: Recipe,
    precisions: Sequence[Precision],
    images: ImageSource,
    staging: Path,
    progress: Progress,
    split: Split | None,
) -> tuple[list[Manifest], str | None]:
    """One for each input size, and why INT8 was refused, if it was."""
    progress("running the model in PyTorch")
    fingerprint = source.fingerprint()
    assemblies, checked, variants, refusal = assemble(source, recipe, images), [], [], None
    for assembly in assemblies:
        size = format_sizes([assembly.canvas.size])
        (folder := staging / size).mkdir()
        told = prefixed(progress, size) if len(assemblies) > 1 else progress
        try:
            told("running the model in PyTorch")
            checked.append(alone := batch_check.run_source(assembly, images))
            batch_check.check_source(alone)
            if source.original and not (recipe.overrules_reading or recipe.iou is not None):
                batch_check.check_original(alone, source)
            variant, cause = export_variant(alone, precisions, images, folder, told, split)
            variants.append(variant)
            if cause:
                refusal, split = f"At {size}: {cause}" if len(assemblies) > 1 else cause, None
        except CheckFailed as error:
            if len(assemblies) > 1:
                raise CheckFailed(f"At {size}: {error}") from error
            raise
    if refusal:
        usable = [name for name in variants[0].graphs if name != "int8"]
        variants = [
            each.model_copy(update={"graphs": {name: each.graphs[name] for name in usable}})
            for each in variants
        ]
    if any(graph.matched is None for each in variants for graph in each.graphs.values()):
        log.warning(
            "Detections are not verified: the model finds nothing above %s in the check images. "
            "Give --images with things that it can find, and check --mean and --std.",
            THRESHOLD,
        )
    warn_of_loss(source, recipe, checked, images, progress)
    reading = assemblies[0].reading
    parts = [
        Manifest(
            versions=versions.installed("torch", "onnx", "transformers"),
            recipe=recipe,
            fingerprint=fingerprint,
            head=reading.head,
            nms_iou=reading.nms_iou,
            max_detections=source.max_detections,
            labels=assemblies[0].labels,
            layout=reading.layout,
            proven_batches=batch_check.SIZES,
            **dict(variant),
        )
        for variant in _gather(variants, staging)
    ]
    return parts, refusal


def _gather(variants: Sequence[Variant], staging: Path) -> list[Variant]:
    """Bring each size's files out of its own folder, with one file of weights for each precision."""
    sizes = [each.canvas.size for each in variants]
    folders = [staging / format_sizes([size]) for size in sizes]
    if len(variants) == 1:
        for path in folders[0].iterdir():
            path.replace(staging / path.name)
        return list(variants)

    def moved(artifact: Artifact | None, index: int) -> Artifact | None:
        if artifact is None:
            return None
        stem, ending = artifact.file.split(".", 1)
        path = (folders[index] / artifact.file).replace(staging / file_name(stem, ending, sizes, index))
        return artifact.model_copy(update={"file": path.name})

    graphs = [dict(each.graphs) for each in variants]
    for precision in graphs[0]:
        ending, weights = f"{precision}.onnx", staging / f"model.{precision}.onnx.data"
        targets = [staging / file_name("model", ending, sizes, index) for index in range(len(sizes))]
        share_weights([folder / f"model.{ending}" for folder in folders], targets, weights)
        data = describe(weights) if weights.stat().st_size else None
        for each, target in zip(graphs, targets, strict=True):
            each[precision] = each[precision].model_copy(update={"onnx": describe(target), "data": data})
    return [
        each.model_copy(
            update={
                "graphs": graphs[at],
                "torch": moved(each.torch, at),
                "reference": moved(each.reference, at),
            }
        )
        for at, each in enumerate(variants)
    ]
