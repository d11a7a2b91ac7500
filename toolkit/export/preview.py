"""The preview: the check images as the model sees them, with the boxes that wtk reads from it.

It shows the user's images, so it lies beside the package and is not copied with that.
"""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from toolkit.accuracy.reference import as_returned
from toolkit.errors import BadInput
from toolkit.images.drawing import PREVIEW, is_drawn, save_drawn
from toolkit.images.fitting import read_fitted
from toolkit.package.folder import Package
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks import draw_detections, task_of
from toolkit.system.files import refuse_overwrite

log = logging.getLogger(__name__)

_SIDE, _GAP, _COLUMNS = 480, 4, 3
_LEAST_SCORE, _MOST_BOXES = 0.25, 1000


def preview_path(folder: Path) -> Path:
    named = folder.resolve() if folder.name in ("", "..") else folder
    return named.parent / f"{named.name}.{PREVIEW}"


def write_preview(
    package: Package, paths: Sequence[Path], outputs: Sequence[Sequence[np.ndarray]], path: Path
) -> None:
    """`paths` are the check images, and `outputs` each input size's for them."""
    try:
        for earlier in filter(is_drawn, (path, package.folder / PREVIEW)):
            earlier.unlink()
        if task_of(package.manifest.head).has_boxes:
            refuse_overwrite(path, is_drawn, "do without the preview")
            save_drawn(_sheet(package.manifest, paths, outputs), path)
    except (BadInput, OSError) as error:
        log.warning("There is no preview: %s", error)


def _sheet(manifest: Manifest, paths: Sequence[Path], outputs: Sequence[Sequence[np.ndarray]]) -> Image.Image:
    """Each image is drawn at the input size that it would go to."""
    results = [
        as_returned(own, manifest, each, _LEAST_SCORE)
        for own, each in zip(outputs, manifest.variants, strict=True)
    ]
    canvases, tiles = [each.canvas for each in manifest.variants if each.canvas], []
    for index, image in enumerate(paths):
        pixels, _, variant = read_fitted(image, canvases)
        found, scale = results[variant][index], _SIDE / max(pixels.shape[:2])
        assert isinstance(found, Detections)
        shown = found.take(slice(_MOST_BOXES))
        height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
        tiles.append(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
        draw_detections(tiles[-1], shown, manifest.labels, scale)
    across, down = (max(sides) + _GAP for sides in zip(*(tile.size for tile in tiles), strict=True))
    shape = min(len(tiles), _COLUMNS) * across, math.ceil(len(tiles) / _COLUMNS) * down
    sheet = Image.new("RGB", (shape[0] - _GAP, shape[1] - _GAP), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % _COLUMNS * across, index // _COLUMNS * down))
    return sheet
