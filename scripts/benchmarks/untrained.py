"""Ultralytics' architectures, with untrained weights that find boxes.

As initialised, a network scores everything near zero, and any comparison of its detections passes
on nothing. So each layer is scaled to the bundled photographs until a few boxes in each score high.
The boxes mean nothing, but every backend has to find the same ones.
"""

from pathlib import Path

import numpy as np
import torch

from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.images.fitting import fit
from toolkit.package.manifest import Canvas

# Small activations keep SiLU nearly linear, so that rounding errors do not grow from layer to layer.
GAIN = 0.1
BOXES_AN_IMAGE = 15
MARGIN = 0.2  # between the logits of a box's two best classes


def separate_classes(bias: torch.Tensor, logits: torch.Tensor) -> None:
    """Lower each class that comes a close second for a confident box, since FP16 could swap the two."""
    while len(bias) > 1:
        best, classes = (logits + bias).topk(2, dim=1)
        is_close = (best[:, 0] > -0.5) & (best[:, 0] - best[:, 1] < MARGIN)
        if not is_close.any():
            return
        bias[classes[is_close, 1][0]] -= MARGIN


def calibrate(model: torch.nn.Module, pixels: torch.Tensor) -> None:
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum, norm.eps = 1.0, 1e-7
            torch.nn.init.constant_(norm.weight, GAIN)
    model.train()(pixels)
    model.eval()

    def spread(conv: torch.nn.Conv2d, inputs: tuple[torch.Tensor], logits: torch.Tensor) -> None:
        logits = logits - conv.bias.view(1, -1, 1, 1)
        scale = 1 / logits.std()
        best = (logits * scale).amax(1).flatten()
        conv.weight *= scale
        conv.bias.fill_(-best.topk(BOXES_AN_IMAGE * len(pixels) // 3).values[-1])
        separate_classes(conv.bias, (logits * scale).movedim(1, -1).flatten(0, -2))

    hooks = [branch[-1].register_forward_hook(spread) for branch in model.model[-1].cv3]
    model(pixels)
    for hook in hooks:
        hook.remove()
    for branch in model.model[-1].cv2:
        # Favour near edges, so that boxes are a few cells wide and not half the image.
        branch[-1].bias.copy_(-0.7 * torch.arange(16.0).repeat(4))


def photographs(size: int, kind: str = "opencv-linear") -> np.ndarray:
    """The very pixels that export will check a model on: an untrained one is unsteady on any others."""
    canvas = Canvas(height=size, width=size, resize="letterbox", filter=kind)
    return np.stack([fit(read_image(image), canvas)[0] for image in find_images(None)])


@torch.no_grad()
def untrained(config: str, images: np.ndarray, task: str = "detect", classes: int = 80) -> torch.nn.Module:
    from ultralytics.nn import tasks

    kinds = {"detect": "Detection", "segment": "Segmentation", "pose": "Pose", "obb": "OBB"}
    torch.manual_seed(0)
    model = getattr(tasks, f"{kinds[task]}Model")(config, nc=classes, verbose=False)
    calibrate(model, torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    return model


def save_checkpoint(model: torch.nn.Module, path: Path, size: int, task: str = "detect") -> None:
    torch.save({"model": model, "train_args": {"task": task, "imgsz": size}}, path)
