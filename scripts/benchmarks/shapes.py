"""Drawn shapes with labels for each of Ultralytics' tasks, and small YOLOs trained on them."""

import numpy as np
from PIL import Image, ImageDraw

SIDE = 128
NAMES = ["rectangle", "ellipse", "triangle"]
SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb"}

_TURN = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
_TRIANGLE = np.array([(-1, 1), (1, 1), (0, -1)])  # its corners are every shape's keypoints
_OUTLINES = [_SQUARE, np.stack([np.cos(_TURN), np.sin(_TURN)], 1), _TRIANGLE]


def picture(height, width, seed, task="detect"):
    """An image, and the text of its YOLO label file."""
    rng, lines = np.random.default_rng(seed), []
    image = Image.fromarray(rng.integers(0, 90, (height, width, 3), np.uint8))
    draw, extent = ImageDraw.Draw(image), np.array([width, height])
    for label in rng.integers(3, size=rng.integers(1, 4)):
        half, angle = rng.uniform(0.1, 0.225, 2) * extent.min(), 0
        if task == "obb":
            half, angle = half.max() * np.array([1.1, 0.5]), rng.uniform(0, np.pi)
        axes = half[:, None] * [(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))]
        reach = np.abs(axes).sum(0)
        centre = rng.uniform(reach, extent - reach)
        outline, corners, points = (centre + each @ axes for each in (_OUTLINES[label], _SQUARE, _TRIANGLE))
        draw.polygon(outline.ravel().tolist(), tuple(rng.integers(130, 256, 3)))
        box = [*centre / extent, *2 * reach / extent]
        values = {
            "detect": box,
            "segment": (outline / extent).ravel(),
            "pose": [*box, *np.c_[points / extent, [2] * 3].ravel()],
            "obb": (corners / extent).ravel(),
        }[task]
        lines.append(" ".join(map(str, [label, *values])))
    return image, "\n".join(lines)


def write_data_set(folder, task, seeds):
    for kind in "images", "labels":
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        image, lines = picture(*[(SIDE, SIDE), (72, SIDE), (SIDE, 96)][seed % 3], seed, task)
        image.save(folder / "images" / f"{seed}.png")
        (folder / "labels" / f"{seed}.txt").write_text(lines)
    shape = "kpt_shape: [3, 3]\n" * (task == "pose")
    (folder / "data.yaml").write_text(f"train: images\nval: images\n{shape}names: {NAMES}")
    return folder / "data.yaml"


def trained(folder, task, family="yolo11n"):
    """The weights' path. They are kept in `folder`, and used again."""
    write_data_set(folder, task, range(320))
    return train(folder, f"{family}{SUFFIXES[task]}", SIDE)


def train(folder, architecture, side):
    """On the data.yaml in `folder`, unless that has the weights already."""
    from ultralytics import YOLO

    weights = folder / "run" / "weights" / "last.pt"
    if not weights.exists():
        recipe = {"epochs": 18, "optimizer": "AdamW", "lr0": 0.003, "mosaic": 0, "nbs": 16, "imgsz": side}
        quiet = {"device": "cpu", "workers": 0, "plots": False, "val": False, "amp": False}
        model = YOLO(f"{architecture}.yaml")
        model.train(data=folder / "data.yaml", project=folder, name="run", exist_ok=True, **recipe, **quiet)
    return weights
