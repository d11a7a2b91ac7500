"""The module that gets exported: scaling and normalising, the user's network, and a decoder."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from toolkit.errors import BadInput, summarise
from toolkit.export.guess import guess_head, is_background
from toolkit.export.heads import Decoder, make_decoder
from toolkit.package.literals import Head
from toolkit.package.manifest import Canvas, Manifest, Recipe
from toolkit.sources.source import Source

DEFAULT_SIZE = (640, 640)
DETECTION_OUTPUTS = ["boxes", "scores", "labels"]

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


class Pipeline(torch.nn.Module):
    """With no decoder it is the bare network, on its own float input."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: torch.nn.Module, canvas: Canvas, decoder: Decoder | None) -> None:
        super().__init__()
        self.network, self.decoder = network, decoder
        self.input_dtype = torch.float32  # float16 for a network that has been through .half()
        self.centred = any(canvas.mean)
        for name, values in (("mean", canvas.mean), ("std", canvas.std)):
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1) * 255, persistent=False)
        self.training = False

    def contains(self, kind: type[T]) -> T | None:
        return next((part for part in self.modules() if isinstance(part, kind)), None)

    def normalise(self, images: Tensor) -> Tensor:
        # The cast comes first: TensorRT allows no other operator on uint8.
        pixels = images.float().permute(0, 3, 1, 2)
        return (pixels - self.mean if self.centred else pixels) / self.std

    def dense(self, images: Tensor) -> list[Tensor]:
        """The network's own outputs, as far as they are used."""
        pixels = self.normalise(images) if self.decoder else images.clone()  # some models work in place
        outputs = flatten(self.network(pixels.to(self.input_dtype)))
        return [outputs[name] for name in self.decoder.reads] if self.decoder else list(outputs.values())

    def finish(self, dense: list[Tensor]) -> tuple[Tensor, ...]:
        if self.decoder:
            return self.decoder(*dense)
        return tuple(output.float() if output.is_floating_point() else output for output in dense)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.finish(self.dense(images))


@dataclasses.dataclass(frozen=True)
class Assembly:
    pipeline: Pipeline
    head: Head
    canvas: Canvas
    output_names: list[str]
    labels: tuple[str, ...]

    @property
    def nms_iou(self) -> float | None:
        return self.pipeline.decoder.nms_iou if self.pipeline.decoder else None


def assemble(source: Source, recipe: Recipe) -> Assembly:
    """Settle what the recipe leaves open, by running the network once. `source` is on the CPU."""
    height, width = recipe.size or source.size or DEFAULT_SIZE
    outputs = _sample_outputs(source, height, width)
    head = recipe.head or source.head or guess_head(outputs, source)
    canvas = Canvas(
        height=height,
        width=width,
        resize=recipe.resize
        or source.resize
        or ("stretch" if head in ("detr", "detr-sigmoid", "raw") else "letterbox"),
        mean=recipe.mean or source.mean or (0, 0, 0),
        std=recipe.std or source.std or (1, 1, 1),
    )
    if head == "raw":
        # PyTorch's exporter numbers unnamed outputs, yet refuses a number as a name.
        names = [f"output_{name}" if name.isdigit() else name for name in outputs]
        return Assembly(Pipeline(source.module, canvas, None), head, canvas, names, source.labels)
    decoder = make_decoder(head, outputs, canvas, recipe.iou, source).eval()
    classes = decoder.classes or 0
    names_background = head == "detr" and bool(source.labels) and is_background(source.labels[-1])
    if source.labels and classes and len(source.labels) not in (classes, classes + names_background):
        raise BadInput(
            f"The model names {len(source.labels)} classes, and --head {head} reads {classes}. "
            f"Choose {'--head detr-sigmoid' if head == 'detr' else 'another --head'}, or correct the names."
        )
    labels = source.labels or tuple(map(str, range(classes)))
    return Assembly(Pipeline(source.module, canvas, decoder), head, canvas, DETECTION_OUTPUTS, labels)


def reassemble(source: Source, manifest: Manifest) -> Pipeline:
    """The pipeline that a package was exported from, without running anything."""
    assert manifest.canvas
    if manifest.head == "raw":
        return Pipeline(source.module, manifest.canvas, None)
    outputs = {
        spec.name: torch.empty(1, *(side or 0 for side in spec.shape), device="meta")
        for spec in manifest.decoded_from
    }
    decoder = make_decoder(manifest.head, outputs, manifest.canvas, manifest.recipe.iou, source)
    return Pipeline(source.module, manifest.canvas, decoder)


def _sample_outputs(source: Source, height: int, width: int) -> dict[str, Tensor]:
    def run(batch: int) -> dict[str, Tensor]:
        noise = torch.rand(batch, 3, height, width, generator=torch.Generator().manual_seed(0))
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return flatten(source.module(noise))

    try:
        outputs = run(1)
    except Exception as error:
        for batch in (2, 4, 8):
            try:
                run(batch)
            except Exception:
                continue
            raise BadInput(
                f"The model's batch size is frozen: it runs at batch {batch} and fails at 1 "
                f"({summarise(error)}). Write x.shape[0] or -1 where it spells out the batch size."
            ) from error
        raise BadInput(
            f"The model fails on a float [1, 3, {height}, {width}] input ({summarise(error)}). "
            "If it was made for another size, give --size."
        ) from error
    if any(name.startswith("output_0_") and name.endswith("boxes") for name in outputs):
        raise BadInput(
            "The model returns a dict for each image, whose shapes vary. For a torchvision detector, "
            "have the factory return the model itself; otherwise return boxes and scores for the whole batch."
        )
    if not outputs:
        raise BadInput("The model returns no tensors. Make it return a tensor, or a tuple or dict of them.")
    return outputs
