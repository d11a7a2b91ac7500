"""The module that gets exported: scaling and normalising, the user's network, and a decoder."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from toolkit.export.layouts import every_layout
from toolkit.export.layouts.layout import Decoder, Reading
from toolkit.images.fitting import LUMA
from toolkit.package.manifest import Canvas, Manifest, Variant
from toolkit.sources.source import Source

T = TypeVar("T")


def flatten(output: object, name: str = "output") -> dict[str, Tensor]:
    """Every tensor in a model's output, named by its key or its place."""
    if isinstance(output, Tensor):
        return {name: output}
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, Mapping):
        parts = {str(key) if name == "output" else f"{name}_{key}": part for key, part in output.items()}
    elif isinstance(output, list | tuple):
        parts = {f"{name}_{index}": part for index, part in enumerate(output)}
    else:
        return {}
    return {key: tensor for label, part in parts.items() for key, tensor in flatten(part, label).items()}


class Padding(torch.nn.Module):
    """Gives float `[batch, H, W]`: 0 in the last rows and columns that hold only the padding's colour.

    Read from the pixels, the mask needs no second input, which every backend and client would have to fill.
    """

    colour: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, canvas: Canvas) -> None:
        super().__init__()
        self.register_buffer("colour", torch.tensor(canvas.padding, dtype=torch.float32), persistent=False)
        for name, count in ("rows", canvas.height), ("columns", canvas.width):
            self.register_buffer(name, torch.arange(count, dtype=torch.float32), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        differs = (images.float() - self.colour).abs().amax(3).clamp(max=1)
        down, across = (
            (places <= (differs.amax(axis) * places).amax(1, keepdim=True)).float()
            for axis, places in ((2, self.rows), (1, self.columns))
        )
        return down.unsqueeze(2) * across.unsqueeze(1)


class Pipeline(torch.nn.Module):
    """With no decoder it is the bare network, on its own float input."""

    mean: Tensor
    std: Tensor
    luma: Tensor | None

    def __init__(
        self,
        network: torch.nn.Module,
        canvas: Canvas,
        decoder: Decoder | None,
        reads: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.decoder, self.bgr = network, decoder, canvas.bgr
        self.reads = decoder.reading.reads if decoder else reads
        self.input_dtype = torch.float32  # float16 for a network that has been through .half()
        self.centred = any(canvas.mean)
        for name, values in (("mean", canvas.mean), ("std", canvas.std)):
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1) * 255, persistent=False)
        luma = torch.tensor(LUMA).view(1, 3, 1, 1) if canvas.grey else None
        self.register_buffer("luma", luma, persistent=False)
        self.padding = Padding(canvas) if canvas.masked else None
        self.training = False

    def contains(self, kind: type[T]) -> T | None:
        return next((part for part in self.modules() if isinstance(part, kind)), None)

    def normalise(self, images: Tensor) -> Tensor:
        # The cast comes first: TensorRT allows no other operator on uint8.
        pixels = images.float().permute(0, 3, 1, 2)
        pixels = (pixels - self.mean if self.centred else pixels) / self.std
        if self.luma is not None:
            return (pixels * self.luma).sum(1, keepdim=True)
        return torch.cat(pixels.split(1, dim=1)[::-1], dim=1) if self.bgr else pixels

    def feed(self, images: Tensor) -> tuple[Tensor, ...]:
        """The network's arguments."""
        pixels = self.normalise(images) if self.decoder else images.clone()  # some models work in place
        if self.padding is None:
            return (pixels.to(self.input_dtype),)
        mask = self.padding(images)
        return (pixels * mask.unsqueeze(1)).to(self.input_dtype), mask

    def dense(self, images: Tensor) -> list[Tensor]:
        """The network's own outputs, as far as they are used."""
        outputs = flatten(self.network(*self.feed(images)))
        return [outputs[name] for name in self.reads or outputs]

    def finish(self, dense: list[Tensor]) -> tuple[Tensor, ...]:
        if self.decoder:
            return self.decoder(*dense)
        return tuple(output.float() if output.is_floating_point() else output for output in dense)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.finish(self.dense(images))


def reassemble(source: Source, manifest: Manifest, variant: Variant) -> Pipeline:
    """The pipeline that a package was exported from, without running anything."""
    assert variant.canvas
    if manifest.head == "raw":
        return Pipeline(source.module, variant.canvas, None, manifest.recipe.model_output)
    reads = tuple(spec.name for spec in variant.decoded_from)
    shapes = [[side or 0 for side in spec.shape] for spec in variant.decoded_from]
    reading = Reading(
        every_layout()[manifest.head],
        reads,
        manifest.layout,
        manifest.nms_iou,
        manifest.agnostic,
        not manifest.gives_candidates,
    )
    return Pipeline(source.module, variant.canvas, reading.decoder(shapes, variant.canvas, source))
