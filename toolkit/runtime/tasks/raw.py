"""A model's own outputs, as they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.fitting import Placement
from toolkit.package.manifest import Manifest, Tensor
from toolkit.runtime.detections import Selection
from toolkit.runtime.tasks.task import Result, Task


class RawTask(Task):
    name = "outputs"
    has_boxes = False

    def select(self, manifest: Manifest, threshold: float, classes: Any) -> Selection:
        if classes is not None:
            raise BadInput("classes needs boxes, and this package has a raw head. Drop it.")
        return super().select(manifest, threshold, None)

    def unpack(
        self, manifest: Manifest, outputs: Sequence[Any], placements: Sequence[Any], selection: Selection
    ) -> list[Any]:
        named = list(zip(manifest.variants[0].outputs, outputs, strict=True))
        return [{spec.name: np.array(out[slot]) for spec, out in named} for slot in range(len(placements))]

    def on_canvas(
        self, outputs: Sequence[np.ndarray], specs: Sequence[Tensor], whole: Placement, nms_iou: float | None
    ) -> list[Result]:
        names = [spec.name for spec in specs]
        return [dict(zip(names, slot, strict=True)) for slot in zip(*outputs, strict=True)]

    def served(self, manifest: Manifest) -> list[Tensor]:
        return list(manifest.outputs)

    def saved(self, result: Any) -> Iterator[np.ndarray]:
        return iter(result.values())

    def restored(self, manifest: Manifest, read: Callable[[], np.ndarray]) -> Result:
        return {spec.name: read() for spec in manifest.variants[0].outputs}
