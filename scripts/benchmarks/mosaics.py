"""Large pictures with small objects: annotated photographs at their own scale, scattered on grey."""

import json

import numpy as np
from PIL import Image

from toolkit.images.decoding import read_image
from toolkit.system.threads import batches

COLUMNS, ROWS, CELL = 5, 4, 700


def write(images, annotations, folder):
    """JPEG files, and instances.json beside them. `annotations` is in COCO's format."""
    coco, random = json.loads(annotations.read_text()), np.random.default_rng(0)
    entries = [each for each in coco["images"] if (images / each["file_name"]).exists()]
    entries = [each for each in entries if max(each["width"], each["height"]) <= CELL]
    folder.mkdir(parents=True, exist_ok=True)
    pictures, places = [], {}
    for number, group in enumerate(batches(random.permutation(entries), COLUMNS * ROWS)):
        canvas = np.full((ROWS * CELL, COLUMNS * CELL, 3), 114, np.uint8)
        for cell, entry in zip(np.ndindex(ROWS, COLUMNS), group, strict=False):
            photograph = read_image(images / entry["file_name"])
            size = np.array(photograph.shape[:2])
            top, left = (np.array(cell) * CELL + random.integers(CELL - size + 1)).tolist()
            canvas[top : top + size[0], left : left + size[1]] = photograph
            places[entry["id"]] = number, left, top
        Image.fromarray(canvas).save(folder / (name := f"{number}.jpg"), quality=95)
        pictures.append({"id": number, "file_name": name, "width": COLUMNS * CELL, "height": ROWS * CELL})
    objects = [
        _moved(each, *places[each["image_id"]]) for each in coco["annotations"] if each["image_id"] in places
    ]
    content = {"images": pictures, "annotations": objects, "categories": coco["categories"]}
    (folder / "instances.json").write_text(json.dumps(content))
    return folder


def _moved(entry, picture, left, top):
    x, y, width, height = entry["bbox"]
    kept = {key: entry[key] for key in ("id", "category_id", "iscrowd", "area")}
    return kept | {"image_id": picture, "bbox": [x + left, y + top, width, height]}
