"""Decide what the recipe leaves open, and put the pipeline together."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from toolkit.errors import BadInput
from toolkit.export.feeding import canvas_for
from toolkit.export.layouts.layout import DEFAULT_IOU, Reading
from toolkit.export.layouts.roles import tables
from toolkit.export.layouts.values import describe_outputs
from toolkit.export.module import Pipeline
from toolkit.export.probing import run_on_noise
from toolkit.export.reading import choose_reading
from toolkit.export.sizes import sizes_to_export
from toolkit.export.trials import Trial, Trials
from toolkit.images.finding import ImageSource
from toolkit.package.literals import Precision, Size, output_names
from toolkit.package.manifest import Canvas, Quantization, Recipe
from toolkit.sources.source import CANVAS_BOXES, Source

log = logging.getLogger(__name__)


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


def assemble(source: Source, recipe: Recipe, images: ImageSource) -> list[Assembly]:
    """One for each input size, all read as the first is. `source` is on the CPU."""
    sizes = sizes_to_export(source, recipe)
    _check_flags(source := with_channels(source, sizes[0]), recipe)
    trial = choose_reading(Trials(source, images, sizes[0]), recipe)
    _tell(trial, source)
    reading, labels = _with_flags(trial.reading, source, recipe), _labels(trial, source, recipe)
    assemblies = []
    # PyTorch's exporter numbers unnamed outputs, yet refuses a number as a name.
    names = [f"output_{name}" if name.isdigit() else name for name in reading.reads]
    names = names if reading.head == "raw" else output_names(reading.head, reading.gives_candidates)
    for size in sizes:
        outputs = trial.outputs if size == sizes[0] else run_on_noise(source, size)
        canvas = canvas_for(reading.head, size, source, recipe)
        decoder = reading.decoder_for(outputs, canvas, source)
        pipeline = Pipeline(source.module, canvas, decoder, reading.reads)
        own = source.max_detections, source.quantization
        assemblies.append(Assembly(pipeline, reading, canvas, names, labels, *own))
    return assemblies


def with_channels(source: Source, size: Size) -> Source:
    """A model whose first convolution has one input channel is grey, unless it runs on three."""
    first = next((each for each in source.module.parameters() if each.ndim == 4), None)
    if first is None or first.shape[1] != 1:
        return source
    with suppress(Exception), torch.no_grad():
        source.module(torch.zeros(1, 3, *size))
        return source
    with suppress(Exception), torch.no_grad():
        source.module(torch.zeros(1, 1, *size))
        return replace(source, channels=1)
    return source


def _check_flags(source: Source, recipe: Recipe) -> None:
    if source.usually_normalised and not (recipe.mean or recipe.std or recipe.pixel_range):
        log.warning(
            "%s models are usually trained on normalised pixels, and this one gets 0..1 unless you give "
            "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225.",
            source.usually_normalised,
        )
    if source.cut and source.nms_iou is None and recipe.iou is None and recipe.head != "raw":
        raise BadInput("The file's NMS takes its IoU as an input, so it does not say which. Give --iou.")
    has_box_flags = recipe.iou is not None or recipe.box_format or recipe.nms or recipe.agnostic
    if has_box_flags and (recipe.head or source.head) == "raw":
        raise BadInput(
            "--iou, --nms, --agnostic and --box-format need boxes, and --head raw has none. "
            "Drop one or the other."
        )


def _tell(trial: Trial, source: Source) -> None:
    if source.cut:
        log.info(
            "The file has NMS inside%s. wtk cuts the graph before its %s, and runs NMS "
            "itself, from your threshold up.",
            "" if source.nms_iou is None else f", at IoU {source.nms_iou:g}",
            source.cut.operator,
        )
    for remark in filter(None, (*trial.remarks, trial.objection)):
        log.warning("%s", remark)
    used = *trial.reading.reads, CANVAS_BOXES
    if unused := {name: each for name, each in trial.outputs.items() if name not in used}:
        level = logging.WARNING if tables(unused) else logging.INFO
        log.log(level, "Not using the model's %s. --model-output NAME chooses.", describe_outputs(unused))


def _labels(trial: Trial, source: Source, recipe: Recipe) -> tuple[str, ...]:
    """--names has no say in how outputs are read, so that a wrong list cannot make a wrong reading fit."""
    if recipe.names and trial.labels and len(recipe.names) != len(trial.labels):
        raise BadInput(
            f"--names lists {len(recipe.names)} classes, and the model has {len(trial.labels)}. "
            "Give one name for each of its labels, in their order."
        )
    if recipe.are_names_renumbered:
        if not trial.labels:
            raise BadInput(
                "The model does not show how many classes it has, so its labels may be the ids in --names, "
                "or count from 0. Give --names a list with one class on each line, from label 0 on."
            )
        log.info("The categories in --names are taken as labels from 0, in the order of their ids.")
    if not (recipe.names or source.labels or trial.reading.head == "raw"):
        log.info("The model has no class names, so its classes are numbered. --names FILE gives them.")
    return recipe.names or trial.labels


def _with_flags(reading: Reading, source: Source, recipe: Recipe) -> Reading:
    if reading.nms_iou is None and recipe.agnostic:
        raise BadInput(
            "--agnostic changes NMS, and this model needs none. "
            f"Add --iou {DEFAULT_IOU} to give it NMS, or drop --agnostic."
        )
    if reading.nms_iou is None and recipe.nms:
        log.info("This model needs no NMS, so its graph gives final boxes with or without --nms.")
    if recipe.boxes_of == "canvas":
        reading = replace(reading, reads=(reading.reads[0], CANVAS_BOXES))
    is_agnostic = recipe.agnostic or (source.is_agnostic and reading.nms_iou is not None)
    return replace(reading, agnostic=is_agnostic, wants_final_boxes=recipe.nms)
