"""Reading a model's outputs in one layout, and holding that against the boxes that it yields."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from toolkit.errors import BadInput
from toolkit.export.feeding import canvas_for
from toolkit.export.layouts.box_formats import (
    find_box_format,
    has_y_first,
    refuse_degenerate_boxes,
    with_box_format,
)
from toolkit.export.layouts.detr import is_background
from toolkit.export.layouts.layout import DEFAULT_IOU, Decoder, Layout, Misfit, NamedOutputs, Reading, Seen
from toolkit.export.layouts.values import CONFIDENT, describe_outputs, grid_cells, share
from toolkit.export.probing import run_on_images, run_on_noise
from toolkit.images.finding import ImageSource
from toolkit.package.literals import BoxFormat, Size
from toolkit.package.manifest import Canvas, Recipe
from toolkit.sources.boxes import MOST_IN_NMS, are_labels, overlapping
from toolkit.sources.source import Source

_PILE_IOU = 0.7


@dataclass(frozen=True)
class Trial:
    reading: Reading
    canvas: Canvas
    outputs: NamedOutputs
    labels: tuple[str, ...]
    remarks: Sequence[str] = ()  # on where it departs from the layout's custom
    objection: str | None = None  # that --box-format has overruled
    finds: bool = False  # some boxes, and not one in every cell


def is_saturated(scores: Tensor, reading: Reading) -> bool:
    """Whether most cells of most images have a box. Without NMS, a crowd can really fill every row."""
    is_dense = reading.nms_iou is not None and scores.shape[1] >= 100
    return is_dense and share((scores >= 0.5).float().mean(1) > 0.75) > 0.5


class Trials:
    """Of one model at one input size. It runs once for each way of feeding it."""

    def __init__(self, source: Source, images: ImageSource, size: Size) -> None:
        self.source, self.size, self._on_noise = source, size, run_on_noise(source, size)
        self._on_images = functools.cache(functools.partial(run_on_images, source, images))

    def see(self, layout: Layout | None, recipe: Recipe, needs_images: bool = False) -> Seen:
        source, head = self.source, layout.head if layout else None
        # A model that its library or its metadata describes needs no evidence from images.
        is_stated = head == "raw" or (head is not None and head == source.head and not source.cut)
        canvas = canvas_for(head, self.size, source, recipe)
        outputs = self._on_noise if is_stated and not needs_images else self._on_images(canvas)
        for name in recipe.model_output or ():
            if name not in outputs:
                raise BadInput(
                    f"--model-output {name} is not an output. The model gives {describe_outputs(outputs)}."
                )
        chosen = {name: outputs[name] for name in recipe.model_output or outputs}
        return Seen(chosen, source, self.size, is_stated)

    def attempt(self, layout: Layout, recipe: Recipe, needs_images: bool = False) -> Trial:
        """Raises `Misfit`."""
        source, seen = self.source, self.see(layout, recipe, needs_images)
        if (match := layout.match(seen)) is None:
            raise Misfit(f"it expects {layout.expects}")
        usual_iou = (source.usual_iou or layout.iou) if match.needs_nms else None
        ious = (recipe.iou, source.nms_iou, usual_iou) if layout.decoder else ()
        iou = next((each for each in ious if each is not None), None)
        reading = Reading(layout, match.reads, match.arrangement, iou)
        canvas = canvas_for(layout.head, self.size, source, recipe)
        if form := recipe.box_format or source.box_format:
            reading = with_box_format(reading, form)
        if (decoder := reading.decoder_for(seen.outputs, canvas, source)) is None:
            return Trial(reading, canvas, seen.outputs, source.labels)
        trial = Trial(reading, canvas, seen.outputs, _labels(decoder, source))
        if not seen.is_stated:
            trial = self._with_order_of_axes(_held_against_its_boxes(trial, seen, recipe), seen, recipe)
        scores = decoder.split(*_read(reading, seen))[1]
        return replace(
            trial, finds=bool((scores > CONFIDENT).any()) and not is_saturated(scores, trial.reading)
        )

    def _with_order_of_axes(self, trial: Trial, seen: Seen, recipe: Recipe) -> Trial:
        """TensorFlow's corners, and those that ONNX's own NMS defines, have y first. No value shows that."""
        reading, shift = trial.reading, self.size[1] // 8
        if recipe.box_format or reading.head != "boxes" or reading.box_format not in ("xyxy", "xyxyn"):
            return trial
        decoder = reading.decoder_for(seen.outputs, trial.canvas, seen.source)
        moved = self._on_images(trial.canvas, shift)
        assert decoder
        if not has_y_first(
            decoder, _read(reading, seen), [moved[name].float() for name in reading.reads], shift
        ):
            return trial
        form: BoxFormat = "yxyxn" if reading.box_format == "xyxyn" else "yxyx"
        remark = (
            f"Reading the boxes as {form}: their second number follows an image that is moved to the right."
        )
        return replace(trial, reading=with_box_format(reading, form), remarks=[*trial.remarks, remark])


def _read(reading: Reading, seen: Seen) -> list[Tensor]:
    return [seen.outputs[name].float() for name in reading.reads]


def _labels(decoder: Decoder, source: Source) -> tuple[str, ...]:
    classes, labels = decoder.classes or 0, source.labels
    names_background = decoder.reading.head == "detr" and bool(labels) and is_background(labels[-1])
    if (background := decoder.arrangement.background) is not None and len(labels) == classes - 1:
        labels = (*labels[:background], "background", *labels[background:])
    if labels and classes and len(labels) not in (classes, classes + names_background):
        raise Misfit(f"the model names {len(labels)} classes, and that reads {classes}")
    return labels or tuple(map(str, range(classes)))


def _held_against_its_boxes(trial: Trial, seen: Seen, recipe: Recipe) -> Trial:
    reading, tensors, remarks, objection = trial.reading, _read(trial.reading, seen), [], None
    decoder = reading.decoder_for(seen.outputs, trial.canvas, seen.source)
    assert decoder
    _, scores, labels = decoder.split(*tensors)
    if (best := float(scores.max())) > 1.001:
        raise Misfit(
            f"it gives a score of {best:.3g}, which is over 1. The model may lack its sigmoid, or have "
            "further columns, such as landmarks"
        )
    if not are_labels(labels.float()):
        raise Misfit("its labels are not whole numbers")
    if reading.arrangement.untrained_class:
        remarks.append(
            "The model has one class, and its column is the same in every row. So objectness alone is the "
            "score, as in YOLOv7's own NMS."
        )
    if recipe.box_format is None and (other := find_box_format(decoder, tensors)):
        decoder.reading = reading = with_box_format(reading, other[0])
        if not seen.source.cut:  # which is held against the file's own boxes
            remarks.append(f"Reading the boxes as {other[0]}: {other[1]}. --box-format overrides this.")
    try:
        refuse_degenerate_boxes(decoder, tensors)
    except Misfit as why:
        if recipe.box_format is None:
            raise
        objection = f"With --box-format {recipe.box_format}, {why}."
    if reading.nms_iou is None and (piles := _why_nms_is_missing(decoder, tensors, trial.canvas)):
        if reading.head == "boxes":
            reading = replace(reading, nms_iou=DEFAULT_IOU)
            remarks.append(
                f"Adding NMS at IoU {DEFAULT_IOU}: {piles}. Give --iou to change that; --iou 1 keeps all."
            )
        else:
            remarks.append(f"The model may need NMS: {piles}. Give --iou {DEFAULT_IOU} to add it.")
    return replace(trial, reading=reading, remarks=remarks, objection=objection)


def _why_nms_is_missing(decoder: Decoder, outputs: Sequence[Tensor], canvas: Canvas) -> str | None:
    reading = decoder.reading
    boxes, scores, labels = (each[:, :MOST_IN_NMS] for each in decoder(*outputs)[:3])
    found = scores > CONFIDENT
    pairs = overlapping(boxes, _PILE_IOU) & (labels.unsqueeze(2) == labels.unsqueeze(1))
    copies, total = int((pairs.tril(-1).any(2) & found).sum()), int(found.sum())
    if copies and copies >= total / 3:
        return f"{copies} of the {total} boxes found are near copies of a better one"
    is_dense = decoder.count > MOST_IN_NMS or grid_cells(*canvas.size, decoder.count) is not None
    if reading.head == "boxes" and is_dense and len(reading.reads) == 1 and (copies or not total):
        return f"the model gives {decoder.count:,} boxes an image, as a dense head does before NMS"
    return None
