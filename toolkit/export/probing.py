"""Running the model itself, on the check images and on noise."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from toolkit.errors import BadInput, CheckFailed, summarise
from toolkit.export.layouts.layout import NamedOutputs
from toolkit.export.layouts.roles import tables
from toolkit.export.module import flatten
from toolkit.images.decoding import read_image
from toolkit.images.finding import ImageSource, find_images
from toolkit.images.fitting import fit, normalise
from toolkit.package.literals import Size
from toolkit.package.manifest import Canvas
from toolkit.sources.source import Source

CHECK_IMAGES = 5


def check_paths(images: ImageSource, most: int = CHECK_IMAGES) -> list[Path]:
    """Spread over the folder."""
    paths = find_images(images)
    return paths[:: max(1, len(paths) // most)][:most]


def check_images(canvas: Canvas, images: ImageSource, least: int, most: int) -> Iterator[np.ndarray]:
    """Fitted to the canvas."""
    spread = check_paths(images, most)
    for index, path in enumerate(islice(cycle(spread), max(least, len(spread)))):
        fitted, _ = fit(read_image(path), canvas)
        # With few images, shifted copies keep every image different.
        yield np.roll(fitted, index // len(spread) * (canvas.width // 8 + 1), axis=1)


def _run(source: Source, pixels: torch.Tensor) -> NamedOutputs:
    with torch.no_grad(), torch.jit.optimized_execution(False):
        return flatten(source.module(pixels))


def run_on_images(source: Source, images: ImageSource, canvas: Canvas, shift: int = 0) -> NamedOutputs:
    """With the images moved so far to the right."""
    runs = []
    for image in check_images(canvas, images, CHECK_IMAGES, CHECK_IMAGES):
        runs.append(_run(source, torch.from_numpy(normalise(np.roll(image, shift, axis=1), canvas))[None]))
    # An output that is not one for each image is of no use, and no harm unless it is all that there is.
    names = [name for name in runs[0] if len({run[name].shape for run in runs if name in run}) == 1]
    outputs = {
        name: torch.cat([run[name] for run in runs]) for name in names if runs[0][name].shape[:1] == (1,)
    }
    if len(names) < len(runs[0]) and not tables(outputs):
        raise BadInput(
            "The shapes of the model's outputs change from image to image, and wtk needs fixed ones. "
            "Return the outputs from before the model's own filtering or NMS."
        )
    if not outputs:
        raise BadInput(
            f"For one image the model gives shapes {[list(each.shape) for each in runs[0].values()]}. "
            "Make the batch the first axis of every output, with no bare squeeze()."
        )
    if all(each.isnan().any() for each in outputs.values()):
        raise CheckFailed("The model gives NaN in PyTorch itself. Check its weights, --mean and --std.")
    return outputs


def run_on_noise(source: Source, size: Size) -> NamedOutputs:
    def run(batch: int, height: int = size[0], width: int = size[1]) -> NamedOutputs:
        seeded = torch.Generator().manual_seed(0)
        return _run(source, torch.rand(batch, source.channels, height, width, generator=seeded))

    try:
        outputs = run(1)
    except BadInput:
        raise
    except Exception as error:
        raise _explain_failure(run, source, size, summarise(error)) from error
    if any(name.startswith("output_0_") and name.endswith("boxes") for name in outputs):
        raise BadInput(
            "The model returns a dict for each image, whose shapes vary. For a torchvision detector, "
            "have the factory return the model itself; otherwise return boxes and scores for the whole batch."
        )
    if not outputs:
        raise BadInput("The model returns no tensors. Make it return a tensor, or a tuple or dict of them.")
    return outputs


def _explain_failure(
    run: Callable[..., object], source: Source, size: tuple[int, int], cause: str
) -> BadInput:
    asked = f"{size[0]}x{size[1]}"
    if source.size and source.size != size and source.is_size_fixed:
        return BadInput(f"The model takes only {source.size[0]}x{source.size[1]}, not {asked}. Drop --size.")
    for stride in (32, 64, 128, 56):
        if (rounded := tuple(-(-side // stride) * stride for side in size)) != size:
            with suppress(Exception):
                run(1, *rounded)
                return BadInput(
                    f"The model fails at {asked} and runs at the next multiple of {stride}, which is likely "
                    f"its stride. Give --size {rounded[0]}x{rounded[1]}."
                )
    for batch in (2, 4, 8):
        with suppress(Exception):
            run(batch)
            return BadInput(
                f"The model's batch size is frozen: it runs at batch {batch} and fails at 1 "
                f"({cause}). Write x.shape[0] or -1 where it spells out the batch size."
            )
    return BadInput(
        f"The model fails on a float [1, {source.channels}, {size[0]}, {size[1]}] input ({cause}). "
        "If it was made for another size, give --size."
    )
