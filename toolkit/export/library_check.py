"""Hold wtk's canvas against the model's own library."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit.accuracy.matching import Agreement, found_again, loses_too_many
from toolkit.accuracy.reference import as_results
from toolkit.errors import summarise
from toolkit.export.probing import check_paths
from toolkit.export.sizes import better_flags
from toolkit.images.decoding import read_image, upright_size
from toolkit.images.finding import ImageSource, find_images
from toolkit.images.fitting import best_size, place
from toolkit.package.manifest import Manifest, Recipe
from toolkit.package.sizes import format_sizes
from toolkit.runtime.detections import Detections
from toolkit.runtime.nms import rule_of
from toolkit.sources.source import Source
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)


def library_results(
    source: Source, recipe: Recipe, paths: Sequence[Path], device: str, progress: Progress
) -> Iterator[Detections]:
    assert source.library
    detect = source.library.start(device, recipe.iou)
    for done, path in enumerate(paths):
        progress(f"running the model in {source.library.name}", done / len(paths))
        yield detect(read_image(path))


def warn_of_loss(
    source: Source,
    manifest: Manifest,
    outputs: Sequence[Sequence[np.ndarray]],
    images: ImageSource,
    progress: Progress,
) -> None:
    """`outputs` has each input size's, for the check images."""
    head, recipe, sizes = manifest.head, manifest.recipe, manifest.sizes
    if source.library is None or recipe.overrules_reading or head == "raw":
        return
    paths, name, total = check_paths(images), source.library.name, Agreement()
    try:
        expected = list(library_results(source, recipe, paths, "cpu", progress))
    except Exception as error:
        return log.warning(
            "The canvas is not checked, since %s fails on the model: %s", name, summarise(error)
        )
    rule = rule_of(head, manifest.nms_iou, manifest.agnostic)
    for index, (path, theirs) in enumerate(zip(paths, expected, strict=True)):
        shape = upright_size(path)
        variant = manifest.variants[at := best_size(*shape, sizes)]
        own = [each[index : index + 1] for each in outputs[at]]
        (ours,) = as_results(own, variant.outputs, head, rule, variant.canvas)
        assert isinstance(ours, Detections)
        placement = place(*shape, variant.canvas)
        total += found_again(theirs, replace(ours, boxes=placement.to_image(ours.boxes)), *shape)
    flags = better_flags(source, recipe, sizes, find_images(images)) if total.missed else None
    if loses_too_many(total.missed, total.total, head, bool(flags)):
        log.warning(
            "At %s, the model finds %d of the %d boxes that it finds in %s, on the check images. %s",
            format_sizes(sizes),
            total.paired,
            total.total,
            name,
            f"Export with {flags}." if flags else "wtk compare --annotations measures what that costs.",
        )
