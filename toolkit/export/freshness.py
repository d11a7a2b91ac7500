"""Whether a model is still the one that a package was exported from."""

import numpy as np
import torch

from toolkit.accuracy.reference import best_boxes, read_arrays
from toolkit.export.module import reassemble
from toolkit.package.folder import Package
from toolkit.package.manifest import Recipe
from toolkit.runtime.nms import rule_in
from toolkit.sources.source import Source
from toolkit.sources.spec import classify


def is_exported_model(source: Source, recipe: Recipe, package: Package) -> bool:
    """`source` was loaded from `recipe`."""
    manifest, variant = package.manifest, package.manifest.variants[0]  # any input size would tell
    if source.fingerprint() != manifest.fingerprint or variant.reference is None:
        return False
    labels = recipe.names or source.labels
    if source.max_detections != manifest.max_detections or labels not in ((), manifest.labels):
        return False
    if classify(recipe.model) == "huggingface":
        return True
    # No hash covers all the code that a model imports, so see what it does.
    inputs, outputs = read_arrays(package.exported(variant.reference))
    try:
        pipeline = reassemble(source, manifest, variant)
        with torch.no_grad(), torch.jit.optimized_execution(False):
            runs = [pipeline(torch.from_numpy(single[None])) for single in inputs]
    except Exception:
        return False
    found = [np.concatenate([tensor.numpy() for tensor in column]) for column in zip(*runs, strict=True)]
    if manifest.head != "raw":
        rule = rule_in(manifest)
        # Sorted, since rounding can swap boxes of equal score; and only the best, which no cut-off touches.
        found, outputs = (
            [np.sort(array[:, :20], axis=1) for array in best_boxes(side, rule)] for side in (found, outputs)
        )
    return len(found) == len(outputs) and all(
        got.shape == want.shape and np.allclose(got, want, rtol=1e-3, atol=1e-3)
        for got, want in zip(found, outputs, strict=True)
    )
