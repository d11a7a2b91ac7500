"""`wtk export`: capture, fold, prove, convert, and only then write the package."""

import logging
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from toolkit.accuracy.matching import THRESHOLD
from toolkit.accuracy.reference import REFERENCE, save_reference
from toolkit.errors import CheckFailed, summarise
from toolkit.export import batch_check, capture
from toolkit.export.assembly import assemble
from toolkit.export.attempts import proven_graph
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.fp16_emulation import first_divergence, run_half
from toolkit.export.freshness import is_exported_model
from toolkit.export.passes import graphs
from toolkit.export.passes.fp16 import to_half
from toolkit.export.passes.fp16_ranges import out_of_range
from toolkit.export.preview import write_preview
from toolkit.images.finding import ImageSource, find_images
from toolkit.package.folder import Package, commit, describe, editing, existing_package, refuse_foreign
from toolkit.package.literals import Precision
from toolkit.package.manifest import Graph, Manifest, Recipe, Tensor
from toolkit.runtime.backends.ort_session import cpu_session
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source
from toolkit.system import versions
from toolkit.system.progress import Progress, silent

log = logging.getLogger(__name__)

RANGE_IMAGES = 16


def export(
    recipe: Recipe,
    folder: Path,
    precisions: Sequence[Precision] = ("fp32", "fp16"),
    images: ImageSource = None,
    progress: Progress = silent,
    reuse: bool = False,
) -> Package:
    """With `reuse`, a package that already holds this very model is returned as it is."""
    with editing(folder) as staging:
        refuse_foreign(folder, [f"model.{precision}.onnx" for precision in precisions])
        progress("loading the model")
        source = load_source(recipe)
        before = existing_package(folder)
        if reuse and before:
            if _is_current(before, recipe, source, precisions):
                log.info("The export in %s is up to date.", folder)
                return before
            # A step that only refreshes must not drop a graph.
            precisions = [*precisions, *before.manifest.graphs]
        manifest = _export(source, recipe, precisions, images, staging, progress)
        # Earlier engines stay on record: their ONNX hash tells whether they still hold.
        engines = before.manifest.engines if before else ()
        package = commit(folder, manifest.model_copy(update={"engines": engines}), staging)
        write_preview(package, len(find_images(images)))
        return package


def _is_current(package: Package, recipe: Recipe, source: Source, precisions: Sequence[Precision]) -> bool:
    manifest = package.manifest
    exported = manifest.model_copy(update={"engines": ()}).artifacts()
    return (
        manifest.recipe == recipe
        and set(precisions) <= set(manifest.graphs)
        and not any(package.damage(artifact) for artifact in exported)
        and is_exported_model(source, package)
    )


def _export(
    source: Source,
    recipe: Recipe,
    precisions: Sequence[Precision],
    images: ImageSource,
    staging: Path,
    progress: Progress,
) -> Manifest:
    progress("running the model in PyTorch")
    fingerprint = source.fingerprint()
    assembly = assemble(source, recipe, images)
    alone = batch_check.run_source(assembly, images)
    batch_check.check_source(alone)
    if source.original and not (
        recipe.head or recipe.mean or recipe.std or recipe.box_format or recipe.iou is not None
    ):
        batch_check.check_original(alone, source)
    captured = proven_graph(alone, staging, progress)
    model, program, agreement = captured.model, captured.program, alone.agreement(captured.outputs)
    if captured.is_inexact:
        log.warning(
            "The graph's values differ from PyTorch's by more than rounding usually does, but its detections "
            "match and its batch axis holds. Check it on more images with wtk compare."
        )
    if agreement.contradicts("fp32"):
        raise CheckFailed(
            f"The graph disagrees with the model ({agreement}). --verbose shows the exporter's output."
        )
    progress("writing fp32")
    full = _write(model, staging / "model.fp32.onnx")
    written: dict[Precision, Graph] = {"fp32": full.model_copy(update={"matched": agreement.matched})}
    if "fp16" in precisions:
        written["fp16"] = _write_half(model, alone, images, staging, progress)
    written = {precision: graph for precision, graph in written.items() if precision in precisions}
    if any(graph.matched is None for graph in written.values()):
        log.warning(
            "Detections are not verified: the model finds nothing above %s in the check images. "
            "Give --images with things that it can find, and check --mean and --std.",
            THRESHOLD,
        )

    save_reference(staging / REFERENCE, alone.inputs, alone.outputs)
    return Manifest(
        versions=versions.installed("torch", "onnx", "transformers"),
        recipe=recipe,
        fingerprint=fingerprint,
        head=assembly.reading.head,
        nms_iou=assembly.reading.nms_iou,
        max_detections=source.max_detections,
        canvas=assembly.canvas,
        labels=assembly.labels,
        input=Tensor(name=capture.INPUT, dtype=alone.inputs.dtype.name, shape=alone.inputs.shape[1:]),
        outputs=alone.specs,
        decoded_from=alone.dense_specs,
        layout=assembly.reading.layout,
        graphs=written,
        proven_batches=batch_check.SIZES,
        torch=describe(program.replace(staging / program.name)) if program else None,
        reference=describe(staging / REFERENCE),
    )


def _write(model: ir.Model, path: Path) -> Graph:
    data = graphs.save(model, path)
    return Graph(onnx=describe(path), data=describe(data) if data else None)


def _write_half(
    model: ir.Model, alone: SourceOutputs, images: ImageSource, staging: Path, progress: Progress
) -> Graph:
    progress("measuring activation ranges")
    inputs = batch_check.check_inputs(alone.assembly, images, 1, RANGE_IMAGES)
    kept = out_of_range(model, (single[None] for single in inputs), staging)
    progress("writing and checking fp16")
    to_half(model, kept)
    path = staging / "model.fp16.onnx"
    graph = _write(model, path)
    try:
        cpu_session(path)
        agreement = alone.agreement(run_half(path, alone.inputs, staging))
    except Exception as error:
        raise CheckFailed(
            f"The fp16 graph does not run ({summarise(error)}). Export with --precision fp32."
        ) from error
    if agreement.contradicts("fp16"):
        progress("finding where fp16 diverges")
        where = first_divergence(staging / "model.fp32.onnx", path, alone.inputs, staging)
        raise CheckFailed(
            f"The fp16 graph disagrees with the model ({agreement}). {where} Export with --precision fp32."
        )
    return graph.model_copy(update={"matched": agreement.matched, "kept_fp32": kept})
