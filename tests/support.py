"""Scenes with known contents, and the `wtk` command."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from typer.testing import CliRunner

from toolkit.cli import app
from toolkit.export.run import export
from toolkit.images.fitting import fit
from toolkit.package.manifest import Recipe
from toolkit.runtime.detections import Detections, box_iou
from toolkit.runtime.nms import Rule, finish

ROOT = Path(__file__).parent.parent
TINY = f"{ROOT / 'models' / 'tiny.py'}:yolov8"
SIZE = 96
SIZES = WIDE, TALL = (96, 160), (160, 96)
DEFAULT_RULE = Rule(0.45)
ECHO_IOU = 0.4321  # no ratio of small whole numbers falls on it


def zoo(name):
    return f"{ROOT / 'tests' / 'zoo.py'}:{name}"


def export_model(model, folder, images=None, precisions=("fp32", "fp16"), **recipe):
    size = recipe.pop("size", (SIZE, SIZE))
    recipe.setdefault("sizes", (size,) if size else ())
    return export(Recipe(model=str(model), **recipe), folder, precisions, images)


def onnx_of(package, precision):
    (variant,) = package.manifest.variants
    return package.onnx(variant, precision)


@dataclass
class Scene:
    pixels: np.ndarray
    boxes: np.ndarray
    labels: list


def scene(seed):
    """Two squares of different colours on grey, in places that depend on `seed`."""
    rng = np.random.default_rng(seed)
    pixels, boxes, labels = np.full((SIZE, SIZE, 3), 114, np.uint8), [], [seed % 3, (seed + 1) % 3]
    for label, left in zip(labels, (4, 54), strict=True):
        x, y, side = left + 2 * rng.integers(5), 2 * rng.integers(2, 30), 2 * rng.integers(10, 15)
        pixels[y : y + side, x : x + side] = np.eye(3)[label] * 255
        boxes.append([x, y, x + side, y + side])
    return Scene(pixels, np.array(boxes, np.float32), labels)


def save_scenes(folder, count):
    for seed in range(count):
        Image.fromarray(scene(seed).pixels).save(folder / f"{seed}.png")
    return folder


def save_annotations(path, scenes):
    """COCO JSON for scenes that are saved as 0.png, 1.png and so on."""
    objects = [
        {"image_id": at, "category_id": label, "bbox": [x, y, right - x, bottom - y]}
        for at, each in enumerate(scenes)
        for (x, y, right, bottom), label in zip(each.boxes.tolist(), each.labels, strict=True)
    ]
    content = {
        "images": [
            {"id": at, "file_name": f"{at}.png", "width": each.pixels.shape[1], "height": len(each.pixels)}
            for at, each in enumerate(scenes)
        ],
        "categories": [{"id": at, "name": name} for at, name in enumerate(("red", "green", "blue"))],
        "annotations": [{"id": at, **each} for at, each in enumerate(objects, 1)],
    }
    path.write_text(json.dumps(content))
    return path


def shaped_scene(seed, size):
    """A scene with grey added below or to the right, at twice `size`. Its boxes are twice the scene's."""
    pixels = np.full((*size, 3), 114, np.uint8)
    pixels[:SIZE, :SIZE] = scene(seed).pixels
    return pixels.repeat(2, 0).repeat(2, 1)


def patchwork(seed):
    """A picture of many tiles, with squares all over it that are too small to be found in the whole."""
    rng, boxes, labels = np.random.default_rng(seed), [], []
    pixels = np.full((420, 700, 3), 114, np.uint8)
    for top in range(0, 420, 140):
        for left in range(0, 700, 140):
            x, y, side = left + rng.integers(4, 50), top + rng.integers(4, 50), rng.integers(20, 30)
            labels.append(int(rng.integers(3)))
            pixels[y : y + side, x : x + side] = np.eye(3)[labels[-1]] * 255
            boxes.append([x, y, x + side, y + side])
    return Scene(pixels, np.array(boxes, np.float32), labels)


def assert_finds(found, truth, scale=1, min_iou=0.9):
    assert sorted(found.labels) == sorted(truth.labels)
    for box, label in zip(truth.boxes * scale, truth.labels, strict=True):
        assert box_iou(box[None], found.boxes[found.labels == label])[0, 0] > min_iou


def found_in(outputs, threshold=0.5, rule=DEFAULT_RULE):
    """Each image's boxes, from a graph's outputs."""
    final = finish(outputs, rule, [threshold] * len(outputs[0]))
    return [Detections(*(each[at, :n] for each in final.arrays[:3])) for at, n in enumerate(final.counts)]


def echo_image(rows):
    """An image from which `zoo.Echo` reads these (x, y, width, height, score, label) candidates."""
    pixels = np.zeros((256, 256, 3), np.uint8)
    pixels[: len(rows), :2] = np.reshape(rows, (-1, 2, 3))
    return pixels


def greedy_nms(rows):
    """torchvision's answer for the same candidates: boxes, scores and labels."""
    import torch
    from torchvision.ops import batched_nms, box_convert

    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    boxes = box_convert(table[:, :4], "cxcywh", "xyxy")
    kept = batched_nms(boxes, table[:, 4], table[:, 5].long(), ECHO_IOU)
    return boxes[kept].clamp(0, 256).numpy(), (table[kept, 4] / 255).numpy(), table[kept, 5].numpy()


def assert_greedy(found, rows):
    for got, want in zip((found.boxes, found.scores, found.labels), greedy_nms(rows), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def chain(length):
    """Each box overlaps the next enough, and the one after that too little."""
    return [(20 + index, 100, 4, 40, 255 - index, 1) for index in range(length)]


def crowd(seed):
    """Best first. Their sizes differ widely, so a pair's overlap needs the size of both."""
    random = np.random.default_rng(seed)
    centres, sides = random.integers(70, 180, (200, 2)), random.integers(5, 100, (200, 2))
    return np.c_[centres, sides, 255 - np.arange(200), random.integers(0, 3, 200)].tolist()


def blocks(page, language="python"):
    """A page's code blocks."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def wtk(*arguments):
    """Run the command in this process."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def python(*arguments, **options):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **pipes, **options)


def assert_gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(filter(running, processes))


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def fitted(pixels, canvas):
    return fit(pixels, canvas)[0]


def layouts(pixels):
    """The same image as libraries hold it: OpenCV's BGR, planes, bottom-up, a crop, without its alpha."""
    return [
        pixels,
        pixels[..., ::-1].copy()[..., ::-1],
        pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0),
        np.asfortranarray(pixels),
        pixels[::-1].copy()[::-1],
        np.pad(pixels[..., ::-1], [(2, 2), (3, 3), (0, 0)])[2:-2, 3:-3, ::-1],
        np.pad(pixels, [(0, 0), (0, 0), (0, 1)])[..., :3],
    ]


def backends_of(detector, lane=0):
    return detector._scheduler.lanes[lane].backends
