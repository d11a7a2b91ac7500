"""preview.jpg: the check images as the model sees them, with the boxes that wtk reads from it."""

import logging
import math

from PIL import Image

from toolkit.accuracy.reference import load_reference
from toolkit.errors import BadInput
from toolkit.images.drawing import PREVIEW, draw_boxes, is_drawn, save_drawn
from toolkit.package.folder import Package
from toolkit.runtime.detections import Detections, captions
from toolkit.system.files import refuse_overwrite

log = logging.getLogger(__name__)

_SIDE, _GAP, _COLUMNS = 480, 4, 3
_LEAST_SCORE, _MOST_BOXES = 0.25, 100


def write_preview(package: Package, distinct: int) -> None:
    """Only the first `distinct` check images are drawn; any others are shifted copies."""
    manifest, path = package.manifest, package.folder / PREVIEW
    if manifest.head == "raw" or not manifest.reference or not manifest.canvas:
        if is_drawn(path):
            path.unlink()
        return
    try:
        refuse_overwrite(path, is_drawn, "do without the preview")
    except BadInput as error:
        return log.warning("%s", error)
    images, results = load_reference(package.folder / manifest.reference.file, manifest)
    scale, count = _SIDE / max(images.shape[1:3]), min(distinct, len(images))
    width, height = (max(1, round(side * scale)) for side in (manifest.canvas.width, manifest.canvas.height))
    shape = min(count, _COLUMNS) * (width + _GAP), math.ceil(count / _COLUMNS) * (height + _GAP)
    sheet = Image.new("RGB", (shape[0] - _GAP, shape[1] - _GAP), "white")
    for index, (pixels, found) in enumerate(zip(images[:count], results, strict=False)):
        assert isinstance(found, Detections)
        shown = found.take(found.scores >= _LEAST_SCORE).take(slice(_MOST_BOXES))
        tile = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
        draw_boxes(tile, shown.boxes * scale, shown.labels, captions(shown, manifest.labels))
        sheet.paste(tile, (index % _COLUMNS * (width + _GAP), index // _COLUMNS * (height + _GAP)))
    save_drawn(sheet, path)
