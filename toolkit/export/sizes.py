"""Which input sizes to export: those given, the model's own, or the fewest that suit the user's images."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Self

import numpy as np
import torch

from toolkit.errors import BadInput
from toolkit.export.feeding import resize_for
from toolkit.images.decoding import upright_size
from toolkit.images.finding import are_bundled
from toolkit.images.fitting import scale_to_fill
from toolkit.package.literals import Size
from toolkit.package.manifest import Recipe
from toolkit.package.sizes import format_sizes
from toolkit.sources.source import Source

DEFAULT_SIZE = (640, 640)
MOST_SIZES = 3

_MOST_IMAGES, _MOST_CANDIDATES = 1000, 32
_SHRINKING = 3  # seeing an image smaller than its library would costs more than seeing it larger
_LEAST_GAIN = 0.03  # in the mean misfit, for a further size to be worth its memory and start time
_CLEAR_GAIN = 0.15  # for other sizes to be worth leaving the usual ones, or exporting again


def own_sizes(source: Source) -> tuple[Size, ...]:
    return source.size or DEFAULT_SIZE, *source.further_sizes


def sizes_to_export(source: Source, recipe: Recipe) -> tuple[Size, ...]:
    sizes = recipe.sizes or own_sizes(source)
    if source.size and source.library and isinstance(source.module, torch.jit.ScriptModule):
        # A trace keeps its anchors. With as many cells in another shape it runs, and misplaces every box.
        for size in sizes:
            if size != source.size and math.prod(size) == math.prod(source.size):
                raise BadInput(
                    f"The model was traced at {format_sizes([source.size])}, and its anchors do not suit "
                    f"{format_sizes([size])}. Export from the checkpoint, or drop that size."
                )
    return sizes


@dataclass(frozen=True)
class ImageShapes:
    """The user's images, as the model's own library would scale them."""

    own: np.ndarray  # [image, 2]: heights and widths
    stretches: bool

    @classmethod
    def scaled(cls, shapes: Sequence[tuple[int, int]], bounds: Sequence[Size], stretches: bool) -> Self:
        """`shapes` are widths and heights."""
        return cls(
            np.array([np.array(each[::-1]) * scale_to_fill(*each, bounds) for each in shapes]), stretches
        )

    def route(self, sizes: Sequence[Size]) -> tuple[np.ndarray, float]:
        """Where each image goes, and the mean misfit: the logarithms of the changes of shape and scale."""
        ratios = np.log(np.array(sizes))[:, None] - np.log(self.own)  # [size, image, side]
        reshaping = np.abs(ratios[..., 0] - ratios[..., 1])
        scaling = ratios.mean(2) if self.stretches else ratios.min(2)
        misfit, routes = reshaping + np.maximum(scaling, -_SHRINKING * scaling), reshaping.argmin(0)
        return routes, float(misfit[routes, np.arange(len(routes))].mean())

    def best_sizes(self, stride: int, usual: Sequence[Size] = ()) -> tuple[Size, ...]:
        """The busiest first. The `usual` ones also suit images that are not here, so they win near-ties."""
        steps = np.round(self.own / stride) if self.stretches else np.ceil(self.own.round() / stride)
        counts = Counter((int(down) * stride, int(across) * stride) for down, across in steps.clip(1))
        best = self._best_among([size for size, _ in counts.most_common(_MOST_CANDIDATES)])
        if usual and self.route(own := self._best_among(usual))[1] - self.route(best)[1] <= _CLEAR_GAIN:
            best = own
        return tuple(best[index] for index, _ in Counter(self.route(best)[0].tolist()).most_common())

    def _best_among(self, candidates: Sequence[Size]) -> tuple[Size, ...]:
        choices = (each for count in range(MOST_SIZES) for each in combinations(candidates, count + 1))
        return min(choices, key=lambda sizes: self.route(sizes)[1] + _LEAST_GAIN * len(sizes))


def _shapes(source: Source, recipe: Recipe, images: Sequence[Path]) -> ImageShapes:
    shapes = [upright_size(path) for path in images[:: -(-len(images) // _MOST_IMAGES)]]
    stretches = resize_for(recipe.head or source.head, source, recipe) == "stretch"
    return ImageShapes.scaled(shapes, source.bounds or own_sizes(source), stretches)


def keeps_shape(source: Source) -> bool:
    """Whether its library scales an image by the short side, so that no one input size suits all shapes."""
    return bool(source.further_sizes)


def choose_sizes(source: Source, recipe: Recipe, images: Sequence[Path]) -> tuple[Size, ...]:
    """The fewest that suit the user's images. A model that takes only its own size keeps it."""
    if source.stride is None or source.is_size_fixed or are_bundled(images):
        return own_sizes(source)
    sizes = _shapes(source, recipe, images).best_sizes(source.stride, own_sizes(source))
    with suppress(Exception), torch.no_grad():  # a trace fails at any size but its own, or is refused
        for size in set(sizes_to_export(source, recipe.at_sizes(sizes))) - set(own_sizes(source)):
            source.module(torch.zeros(1, source.channels, *size))
        return sizes
    return own_sizes(source)


def better_flags(source: Source, recipe: Recipe, sizes: Sequence[Size], images: Sequence[Path]) -> str | None:
    """The options of `wtk export` that come clearly nearer to the library's own fit than `sizes` do."""
    usual = recipe.model_copy(update={"resize": None})
    chosen, shapes = choose_sizes(source, usual, images), _shapes(source, usual, images)
    flags = f"--size {format_sizes(chosen)}"
    if recipe.resize not in (None, "stretch" if shapes.stretches else "letterbox"):
        return f"{flags} and without --resize"
    if source.stride is None or source.is_size_fixed or are_bundled(images):
        return None if set(sizes) == set(chosen) else flags
    return flags if shapes.route(sizes)[1] - shapes.route(chosen)[1] > _CLEAR_GAIN else None
