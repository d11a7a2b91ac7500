"""Whether a DETR that is told of its padding gives boxes as shares of the image, or of the canvas.

That depends on how it was trained, which its files do not record. So it is shown each check image twice: once
filling the canvas, where the two are the same, and once padded.
"""

import logging

import numpy as np
import torch

from toolkit.errors import BadInput
from toolkit.export.assembly import Assembly, assemble
from toolkit.export.probing import check_paths
from toolkit.images.decoding import read_image
from toolkit.images.filters import resize
from toolkit.images.finding import ImageSource
from toolkit.package.literals import BOXES_OF
from toolkit.package.manifest import Recipe
from toolkit.runtime.detections import box_iou
from toolkit.sources.source import Source

log = logging.getLogger(__name__)

_FILL = 0.7  # of each side, by the padded image. Read the wrong way, no box has an IoU of 0.5 then.
_SAME_IOU, _SURE = 0.6, 0.5
_LEAST, _LEAD = 3, 3  # boxes that the right way finds again, and how many times the other's that is


def with_boxes_of(source: Source, recipe: Recipe, images: ImageSource) -> Recipe:
    if not source.has_canvas_boxes or recipe.resize == "stretch" or recipe.head == "raw":
        if recipe.boxes_of:
            raise BadInput("--boxes-of is for a DETR whose processor has a pad_size. Drop it.")
        return recipe
    if recipe.boxes_of:
        return recipe
    ways = {way: recipe.model_copy(update={"boxes_of": way}) for way in BOXES_OF}
    again = {way: _found_again(assemble(source, each, images)[0], images) for way, each in ways.items()}
    worse, better = sorted(again, key=again.__getitem__)
    counts = (
        f"read as shares of the image, {again['image']} boxes stay in place when the check images are padded"
    )
    counts += f", and as shares of the canvas, {again['canvas']}"
    if again[better] < max(_LEAST, _LEAD * again[worse]):
        raise BadInput(
            f"This model's processor pads, and nothing shows what its boxes are shares of: {counts}. Give "
            "--images with things that it can find. Or give --boxes-of canvas if it was trained with "
            "pixel_mask and that pad_size, and --boxes-of image if not."
        )
    log.info("Using --boxes-of %s: %s.", better, counts)
    return ways[better]


def _found_again(assembly: Assembly, images: ImageSource) -> int:
    canvas, count = assembly.canvas, 0
    for path in check_paths(images):
        pixels, (height, width) = read_image(path), (round(_FILL * side) for side in canvas.size)
        padded = np.full((*canvas.size, 3), canvas.padding, np.uint8)
        padded[:height, :width] = resize(pixels, width, height, canvas.filter)
        whole, small = (
            _sure(assembly, each)
            for each in (resize(pixels, canvas.width, canvas.height, canvas.filter), padded)
        )
        count += int((box_iou(whole * _FILL, small).max(1, initial=0) > _SAME_IOU).sum())
    return count


def _sure(assembly: Assembly, image: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        pipeline = assembly.pipeline
        assert pipeline.decoder
        boxes, scores, _ = pipeline.decoder.split(*pipeline.dense(torch.tensor(image[None])))
        return pipeline.decoder.to_corners(boxes)[scores > _SURE].numpy()
