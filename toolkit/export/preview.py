"""preview.jpg: the check images as the model sees them, with the boxes that wtk reads from it."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from toolkit.accuracy.reference import load_reference
from toolkit.errors import BadInput
from toolkit.images.decoding import upright_size
from toolkit.images.drawing import PREVIEW, is_drawn, save_drawn
from toolkit.images.fitting import best_size
from toolkit.package.folder import Package
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks import draw_detections, task_of
from toolkit.system.files import refuse_overwrite

log = logging.getLogger(__name__)

_SIDE, _GAP, _COLUMNS = 480, 4, 3
_LEAST_SCORE, _MOST_BOXES = 0.25, 100


def write_preview(package: Package, paths: Sequence[Path]) -> None:
    """`paths` are the check images. Each is drawn at the input size that it would go to."""
    manifest, path = package.manifest, package.folder / PREVIEW
    if not task_of(manifest.head).has_boxes or not manifest.reference or not manifest.canvas:
        if is_drawn(path):
            path.unlink()
        return
    try:
        refuse_overwrite(path, is_drawn, "do without the preview")
    except BadInput as error:
        return log.warning("%s", error)
    references = [
        load_reference(package.folder / each.reference.file, each)
        for each in manifest.split()
        if each.reference
    ]
    tiles = []
    for index, image in enumerate(paths):
        images, results = references[best_size(*upright_size(image), manifest.sizes)]
        pixels, found, scale = images[index], results[index], _SIDE / max(images.shape[1:3])
        assert isinstance(found, Detections)
        shown = found.take(found.scores >= _LEAST_SCORE).take(slice(_MOST_BOXES))
        height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
        tiles.append(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
        draw_detections(tiles[-1], shown, manifest.labels, scale)
    across, down = (max(sides) + _GAP for sides in zip(*(tile.size for tile in tiles), strict=True))
    shape = min(len(tiles), _COLUMNS) * across, math.ceil(len(tiles) / _COLUMNS) * down
    sheet = Image.new("RGB", (shape[0] - _GAP, shape[1] - _GAP), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % _COLUMNS * across, index // _COLUMNS * down))
    save_drawn(sheet, path)
