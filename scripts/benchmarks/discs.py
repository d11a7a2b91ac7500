"""Crowds of small discs, and a YOLO11n that is trained to find them."""

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.shapes import train

CELL, TRAINING_SIDE, SIDE = 20, 160, 640  # pixels. A cell holds at most one disc.


def picture(side, count, seed):
    """An image, and its discs' corners."""
    rng, across = np.random.default_rng(seed), side // CELL
    image = Image.fromarray(rng.integers(0, 60, (side, side, 3), np.uint8))
    cells = rng.choice(across * across, count, replace=False)
    centres = CELL * np.c_[cells % across, cells // across] + CELL / 2 + rng.uniform(-1, 1, (count, 2))
    radii = rng.uniform(6, 8.5, (count, 1))
    boxes, draw = np.c_[centres - radii, centres + radii], ImageDraw.Draw(image)
    for box in boxes.tolist():
        draw.ellipse(box, tuple(rng.integers(130, 256, 3)))
    return image, boxes


def trained(folder):
    """The weights' path. They are kept in `folder`, and used again."""
    for kind in "images", "labels":
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for seed in range(192):
        image, boxes = picture(TRAINING_SIDE, seed % 65, seed)
        rows = np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]] / TRAINING_SIDE
        image.save(folder / "images" / f"{seed}.png")
        lines = (" ".join(map(str, [0, *row])) for row in rows)
        (folder / "labels" / f"{seed}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text("train: images\nval: images\nnames: [disc]")
    return train(folder, "yolo11n", TRAINING_SIDE)
