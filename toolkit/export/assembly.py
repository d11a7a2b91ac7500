"""Decide what the recipe leaves open, by running the model on the check images."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from toolkit.errors import BadInput, CheckFailed, summarise
from toolkit.export import plausibility
from toolkit.export.head_choice import choose_reading, is_background
from toolkit.export.heads import Decoder, Reading, has_class_scores
from toolkit.export.module import Pipeline, flatten, make_decoder
from toolkit.export.output_roles import Outputs, describe_outputs, tables
from toolkit.export.sizes import resize_for, sizes_to_export
from toolkit.images.decoding import read_image
from toolkit.images.finding import ImageSource, find_images
from toolkit.images.fitting import fit, normalise
from toolkit.package.literals import Head, Precision, Size, output_names, split_head
from toolkit.package.manifest import Canvas, Quantization, Recipe
from toolkit.sources.source import Source

log = logging.getLogger(__name__)

CHECK_IMAGES = 5


@dataclass(frozen=True)
class Assembly:
    pipeline: Pipeline
    reading: Reading
    canvas: Canvas
    output_names: list[str]
    labels: tuple[str, ...]
    max_detections: int | None = None
    quantization: Quantization | None = None  # the model's own

    @property
    def precision(self) -> Precision:
        return "int8" if self.quantization else "fp32"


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


def assemble(source: Source, recipe: Recipe, images: ImageSource) -> list[Assembly]:
    """One for each input size. `source` is on the CPU."""
    size, *further = sizes_to_export(source, recipe)
    first = replace(_assemble_first(source, recipe, images, size), quantization=source.quantization)
    return [first, *(_at_size(first, source, recipe, each) for each in further)]


def _at_size(first: Assembly, source: Source, recipe: Recipe, size: Size) -> Assembly:
    """The outputs are read as they are at the first size."""
    reading, outputs = first.reading, _run_on_noise(source, *size)
    canvas, shapes = (
        _canvas(reading.head, size, source, recipe),
        [outputs[n].shape[1:] for n in reading.reads],
    )
    decoder = make_decoder(reading, shapes, canvas, source) if first.pipeline.decoder else None
    return replace(first, canvas=canvas, pipeline=Pipeline(source.module, canvas, decoder, reading.reads))


def _assemble_first(source: Source, recipe: Recipe, images: ImageSource, size: Size) -> Assembly:
    head, on_noise = recipe.head or source.head, _chosen(_run_on_noise(source, *size), recipe)
    if source.usually_normalised and not (recipe.mean or recipe.std):
        log.warning(
            "%s models are usually trained on normalised pixels, and this one gets 0..1 unless you give "
            "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225.",
            source.usually_normalised,
        )
    if head == "raw":
        if recipe.iou is not None or recipe.box_format or recipe.nms or recipe.agnostic:
            raise BadInput(
                "--iou, --nms, --agnostic and --box-format need boxes, and --head raw has none. "
                "Drop one or the other."
            )
        canvas, reading = _canvas(head, size, source, recipe), Reading(head, tuple(on_noise))
        # PyTorch's exporter numbers unnamed outputs, yet refuses a number as a name.
        names = [f"output_{name}" if name.isdigit() else name for name in on_noise]
        return Assembly(
            Pipeline(source.module, canvas, None, reading.reads),
            reading,
            canvas,
            names,
            source.labels,
            source.max_detections,
        )

    # A model that its library or its metadata describes needs no evidence from images.
    is_known = source.head is not None and head == source.head
    run = functools.cache(lambda canvas: _chosen(_run_on_images(source, canvas, images), recipe))

    def outputs_for(head: Head | None) -> Outputs:
        return on_noise if is_known else run(_canvas(head, size, source, recipe))

    reading = choose_reading(outputs_for(head), head, source, size)
    if head is None and not is_known:  # the head decides how the model is fed, which changes the evidence
        again = replace(source, head=reading.head) if reading.head.startswith("yolo") else source
        reading = choose_reading(outputs_for(reading.head), reading.head, again, size)
    canvas, outputs = _canvas(reading.head, size, source, recipe), outputs_for(reading.head)
    tensors = [outputs[name].float() for name in reading.reads]
    shapes = [each.shape[1:] for each in tensors]
    decoder_of = functools.partial(make_decoder, shapes=shapes, canvas=canvas, source=source)

    if recipe.box_format:
        reading = plausibility.with_box_format(reading, recipe.box_format)
    needs_nms = reading.head.startswith("yolo") or (
        reading.head == "boxes" and has_class_scores("boxes", shapes)
    )
    ious = recipe.iou, source.nms_iou, (source.usual_iou or plausibility.DEFAULT_IOU) if needs_nms else None
    reading = replace(reading, nms_iou=next((iou for iou in ious if iou is not None), None))
    labels = _labels(decoder_of(reading), source)
    if not is_known:
        reading = _plausible(reading, decoder_of, tensors, canvas, recipe)
    reading = _with_nms_flags(reading, recipe)
    if unused := {name: each for name, each in outputs.items() if name not in reading.reads}:
        level = logging.WARNING if tables(unused) else logging.INFO
        log.log(level, "Not using the model's %s. --model-output NAME chooses.", describe_outputs(unused))
    pipeline = Pipeline(source.module, canvas, decoder_of(reading))
    names = output_names(reading.head, reading.gives_candidates)
    return Assembly(pipeline, reading, canvas, names, labels, source.max_detections)


def _with_nms_flags(reading: Reading, recipe: Recipe) -> Reading:
    if reading.nms_iou is None and recipe.agnostic:
        raise BadInput(
            "--agnostic changes NMS, and this model needs none. "
            f"Add --iou {plausibility.DEFAULT_IOU} to give it NMS, or drop --agnostic."
        )
    if reading.nms_iou is None and recipe.nms:
        log.info("This model needs no NMS, so its graph gives final boxes with or without --nms.")
    return replace(reading, agnostic=recipe.agnostic, wants_final_boxes=recipe.nms)


def _plausible(
    reading: Reading,
    decoder_of: Callable[[Reading], Decoder],
    tensors: list[torch.Tensor],
    canvas: Canvas,
    recipe: Recipe,
) -> Reading:
    plausibility.check_scores(decoder_of(reading), tensors)
    if recipe.box_format is None:
        reading = plausibility.correct_box_format(decoder_of(reading), tensors, canvas)
    try:
        plausibility.refuse_degenerate_boxes(decoder_of(reading), tensors, canvas)
    except BadInput as error:
        if recipe.box_format is None:
            raise
        log.warning("%s", error)  # the user has said what the boxes are, and has the last word
    if reading.nms_iou is None:
        return plausibility.add_missing_nms(decoder_of(reading), tensors, canvas)
    return reading


def _canvas(head: Head | None, size: tuple[int, int], source: Source, recipe: Recipe) -> Canvas:
    is_yolox, resize = head == "yolox", resize_for(head, source, recipe)
    if head and split_head(head)[1] == "obb" and resize == "stretch":
        raise BadInput("A rotated box that is stretched is no longer a rectangle. Drop --resize stretch.")
    is_masked = resize == "letterbox" and source.takes_mask and head != "raw"
    return Canvas(
        height=size[0],
        width=size[1],
        resize=resize,
        mean=recipe.mean or source.mean or (0, 0, 0),
        std=recipe.std or source.std or ((1 / 255,) * 3 if is_yolox and not recipe.mean else (1, 1, 1)),
        centred=not (is_yolox or is_masked),
        filter=source.filter,
        bounds=_bounds(size, source) if resize == "letterbox" else (),
        masked=is_masked,
        # YOLOX's first weights took normalised RGB, and are the only ones to need --mean.
        bgr=is_yolox and not recipe.mean,
    )


def _bounds(size: Size, source: Source) -> tuple[Size, ...]:
    """The model's own, where they hold an image back from filling `size`."""
    if not source.bounds or any(size[0] <= height and size[1] <= width for height, width in source.bounds):
        return ()
    # A --size that is longer than the model's library ever uses asks for larger images, not more padding.
    longest = max(*(source.size or ()), *map(max, source.bounds))
    return source.bounds if max(size) <= -(-longest // 32) * 32 else ()


def _labels(decoder: Decoder, source: Source) -> tuple[str, ...]:
    classes, head, labels = decoder.classes or 0, decoder.reading.head, source.labels
    names_background = head == "detr" and bool(labels) and is_background(labels[-1])
    if (background := decoder.layout.background) is not None and len(labels) == classes - 1:
        labels = (*labels[:background], "background", *labels[background:])
    if labels and classes and len(labels) not in (classes, classes + names_background):
        raise BadInput(
            f"The model names {len(labels)} classes, and --head {head} reads {classes}. "
            f"Choose {'--head detr-sigmoid' if head == 'detr' else 'another --head'}, or correct the names."
        )
    return labels or tuple(map(str, range(classes)))


def _chosen(outputs: Outputs, recipe: Recipe) -> Outputs:
    for name in recipe.model_output or ():
        if name not in outputs:
            raise BadInput(
                f"--model-output {name} is not an output. The model gives {describe_outputs(outputs)}."
            )
    return {name: outputs[name] for name in recipe.model_output or outputs}


def _run(source: Source, pixels: torch.Tensor) -> Outputs:
    with torch.no_grad(), torch.jit.optimized_execution(False):
        return flatten(source.module(pixels))


def _run_on_images(source: Source, canvas: Canvas, images: ImageSource) -> Outputs:
    runs = []
    for image in check_images(canvas, images, CHECK_IMAGES, CHECK_IMAGES):
        pixels = torch.from_numpy(normalise(image, canvas))[None]
        runs.append(_run(source, pixels.flip(1) if canvas.bgr else pixels))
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


def _run_on_noise(source: Source, height: int, width: int) -> Outputs:
    def run(batch: int, height: int = height, width: int = width) -> Outputs:
        return _run(source, torch.rand(batch, 3, height, width, generator=torch.Generator().manual_seed(0)))

    try:
        outputs = run(1)
    except BadInput:
        raise
    except Exception as error:
        raise _explain_failure(run, source, (height, width), summarise(error)) from error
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
        f"The model fails on a float [1, 3, {size[0]}, {size[1]}] input ({cause}). "
        "If it was made for another size, give --size."
    )
