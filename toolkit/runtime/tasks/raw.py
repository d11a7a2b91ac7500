"""A model's own outputs, as they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.errors import BadInput
from toolkit.package.manifest import Manifest, TensorSpec
from toolkit.runtime.detections import Selection
from toolkit.runtime.limits import Limits
from toolkit.runtime.tasks.task import Result, Task


class RawTask(Task):
    name = "outputs"
    has_boxes = False

    def select(self, manifest: Manifest, threshold: float, classes: Any) -> Selection:
        if classes is not None:
            raise BadInput("classes needs boxes, and this package has a raw head. Drop it.")
        return super().select(manifest, threshold, None)

    def unpack(
        self,
        manifest: Manifest,
        limits: Limits,
        outputs: Any,
        placements: Sequence[Any],
        selections: Sequence[Selection],
    ) -> list[Any]:
        named = list(zip(manifest.variants[0].outputs, outputs, strict=True))
        return [{spec.name: np.array(out[slot]) for spec, out in named} for slot in range(len(placements))]

    def served(self, manifest: Manifest) -> list[TensorSpec]:
        return list(manifest.outputs)

    def saved(self, result: Any) -> Iterator[np.ndarray]:
        return iter(result.values())

    def restored(self, manifest: Manifest, read: Callable[[], np.ndarray]) -> Result:
        return {spec.name: read() for spec in manifest.variants[0].outputs}
