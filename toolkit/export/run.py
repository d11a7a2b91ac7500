"""`wtk export`: export and check each input size, and only then write the package."""

import logging
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import BadInput, CheckFailed
from toolkit.export import batch_check
from toolkit.export.assembly import Assembly
from toolkit.export.doubts import why_unverified
from toolkit.export.freshness import is_exported_model
from toolkit.export.int8.calibration import ENOUGH, split_images
from toolkit.export.library_check import warn_of_loss
from toolkit.export.padding import with_boxes_of
from toolkit.export.passes.shared_weights import share_weights
from toolkit.export.preview import preview_path, write_preview
from toolkit.export.probing import check_paths
from toolkit.export.side_by_side import Exported, ExportJob, SideBySide
from toolkit.export.sizes import choose_sizes, keeps_shape, sizes_to_export
from toolkit.images.finding import ImageSource, are_bundled, find_images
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
from toolkit.package.origins import located, without_folders
from toolkit.package.precisions import DEFAULTS, graphs_to_write, widest_first
from toolkit.package.sizes import format_sizes
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source
from toolkit.system import versions
from toolkit.system.progress import Progress, silent

log = logging.getLogger(__name__)


def export(
    recipe: Recipe,
    folder: Path,
    precisions: Sequence[Precision] = (),
    images: ImageSource = None,
    progress: Progress = silent,
    reuse: bool = False,
    auto_size: bool = False,
    preview: Path | None = None,
) -> Package:
    """With `reuse`, a package that already holds this very model is returned as it is."""
    with editing(folder) as staging, SideBySide(recipe) as exporters:
        progress("loading the model")
        source = load_source(recipe)
        asked = graphs_to_write(recipe.model, precisions, "int8" if source.quantization else "fp32")
        calibrates = "int8" in asked and not source.quantization
        # FP32 is what INT8 is held against, and what remains if that fails.
        precisions = widest_first(["fp32", *asked] if calibrates else asked or DEFAULTS)
        refuse_foreign(folder, [f"model.{precision}.onnx" for precision in precisions])
        paths = tuple(find_images(images))
        if (auto_size or keeps_shape(source)) and not (recipe.sizes or are_bundled(paths)):
            recipe = recipe.at_sizes(choose_sizes(source, recipe, paths))
            log.info(
                "Your images suit the input size %s.", " and ".join(format_sizes([s]) for s in recipe.sizes)
            )
        recipe, before = with_boxes_of(source, recipe, paths), existing_package(folder)
        if reuse and before:
            if _can_reuse(before, recipe, source, asked):
                return _with_origin(before, recipe, staging)
            precisions = _with_earlier(precisions, before, source)
        split = split_images(paths) if calibrates else None
        if split and (count := len(split.calibrating) + len(split.held_out)) < ENOUGH:
            log.warning(
                "INT8 has only %d different images to calibrate and check on. Give %d or more.", count, ENOUGH
            )
        job = ExportJob(recipe, source.fingerprint(), tuple(precisions), paths, split, staging)
        progress("running the model in PyTorch")
        assembly, exported = exporters.export(source, job, progress)
        refusal = next((each.refusal for each in exported if each.refusal), None)
        if refusal and before and (set(asked) == {"int8"} or before.manifest.calibration):
            raise CheckFailed(f"{refusal} {folder} stays as it was.")
        manifest, outputs = _manifest(job, assembly, exported), [each.outputs for each in exported]
        if any(graph.matched is None for each in manifest.variants for graph in each.graphs.values()):
            log.warning("%s", why_unverified(source, manifest, paths))
        warn_of_loss(source, manifest, outputs, paths, progress)
        package = commit(folder, _with_engines(manifest, before.manifest) if before else manifest, staging)
        write_preview(package, check_paths(paths), outputs, preview or preview_path(folder))
        if refusal:
            raise CheckFailed(f"{refusal} {folder} has only {' and '.join(package.manifest.precisions)}.")
        return package


def _can_reuse(package: Package, recipe: Recipe, source: Source, asked: Sequence[Precision]) -> bool:
    """The images at hand may be for validation, so they never replace a calibration that still holds."""
    manifest = package.manifest
    missing = set(asked or ([] if manifest.calibration else DEFAULTS)) - set(manifest.precisions)
    if (
        without_folders(manifest.recipe).at_sizes(()) != without_folders(recipe).at_sizes(())
        or set(manifest.sizes) != set(sizes_to_export(source, recipe))
        or ((missing or manifest.is_private) and not manifest.calibration)
        or any(package.damage(artifact) for artifact in manifest.without_engines().artifacts())
        or not is_exported_model(source, recipe, package)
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


def _with_origin(package: Package, recipe: Recipe, staging: Path) -> Package:
    """The model may have moved, or the package come from another machine."""
    known = located(package.manifest)
    if (known.model, known.weights) == (recipe.model, recipe.weights):
        return package
    moved = known.model_copy(update={"model": recipe.model, "weights": recipe.weights})
    return commit(package.folder, package.manifest.model_copy(update={"recipe": moved}), staging)


def _with_earlier(precisions: Sequence[Precision], before: Package, source: Source) -> Sequence[Precision]:
    """A step that only refreshes must not drop a graph. INT8 it cannot make again without being asked."""
    if before.manifest.calibration and "int8" not in precisions:
        log.warning(
            "The int8 graph in %s is out of date, and is dropped. Add int8 to --precision to make it again.",
            before.folder,
        )
    earlier = [each for each in before.manifest.precisions if each in DEFAULTS and not source.quantization]
    return [*precisions, *earlier]


def _with_engines(manifest: Manifest, before: Manifest) -> Manifest:
    """Earlier engines stay on record with the files' names. Their ONNX hash tells whether they still hold."""
    earlier = {file_name("", "", before.sizes, at): each.engines for at, each in enumerate(before.variants)}
    variants = (
        each.with_engines(earlier.get(file_name("", "", manifest.sizes, at), ()))
        for at, each in enumerate(manifest.variants)
    )
    return manifest.with_variants(variants).model_copy(update={"timing_cache": before.timing_cache})


def _manifest(job: ExportJob, assembly: Assembly, exported: Sequence[Exported]) -> Manifest:
    variants, reading = [each.variant for each in exported], assembly.reading
    usable = [name for name in variants[0].graphs if all(name in each.graphs for each in variants)]
    is_saturated = any(each.is_saturated for each in exported)
    unverified = {"matched": None} if is_saturated else {}
    variants = [
        each.model_copy(
            update={"graphs": {name: each.graphs[name].model_copy(update=unverified) for name in usable}}
        )
        for each in variants
    ]
    fixed = [each.fixed_batch for each in variants if each.fixed_batch]
    return Manifest(
        versions=versions.installed("torch", "onnx", "transformers"),
        recipe=job.recipe,
        fingerprint=job.fingerprint,
        head=reading.head,
        nms_iou=reading.nms_iou,
        agnostic=reading.agnostic,
        max_detections=assembly.max_detections,
        labels=assembly.labels,
        layout=reading.arrangement,
        proven_batches=tuple(fixed[:1]) or batch_check.SIZES,
        is_saturated=is_saturated,
        variants=tuple(_gather(variants, job.staging)),
    )


def _gather(variants: Sequence[Variant], staging: Path) -> list[Variant]:
    """Bring each size's files out of its own folder, with one file of weights for each precision."""
    sizes = [each.canvas.size for each in variants if each.canvas]
    folders = [staging / each.name for each in variants]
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
