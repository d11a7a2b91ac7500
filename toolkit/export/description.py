"""How wtk read a model, and what of it is in INT8."""

from collections.abc import Iterator

from toolkit.export.layouts import every_layout
from toolkit.package.manifest import Canvas, Manifest, Quantization
from toolkit.runtime.tasks import task_of

_FORMATS = {
    "xyxy": "corners",
    "cxcywh": "centre and size",
    "xywh": "top left corner and size",
    "yxyx": "corners with y first",
}


def describe_reading(manifest: Manifest) -> str:
    variant = manifest.variants[0]  # every input size is read in the same way
    assert variant.canvas
    if manifest.head == "raw":
        return f"Kept the outputs as they are. The model gets {_input(variant.canvas)}."
    usual, layout = every_layout()[manifest.head], manifest.layout
    form = layout.box_format or usual.box_format
    reads = [f"{each.name} {['batch', *each.shape]}".replace("'", "") for each in variant.decoded_from]
    names = ", ".join(reads) if len(reads) <= 3 else f"{reads[0]} and {len(reads) - 1} more"
    across = " across classes" * manifest.agnostic
    parts = [
        f"{_FORMATS[form.removesuffix('n')]} in {'0..1' if form.endswith('n') else 'pixels'}"
        if form
        else usual.encoding,
        *["axes swapped"] * layout.transposed,
        *[f"score in column {layout.columns[4]}, label in {layout.columns[5]}" if layout.columns else ""],
        *["scores as logits" if layout.logits else "scores as probabilities"] * (layout.logits is not None),
        *[f"class {layout.background} as the background"] * (layout.background is not None),
        *["objectness alone as the score"] * layout.untrained_class,
        *[f"{len(manifest.labels)} class{'es' * (len(manifest.labels) > 1)}"] * bool(manifest.labels),
        task_of(manifest.head).describe(layout.further),
        "no NMS" if manifest.nms_iou is None else f"NMS at IoU {manifest.nms_iou:g}{across}",
    ]
    return (
        f"Read {names} as {manifest.head}: {', '.join(filter(None, parts))}. "
        f"The model gets {_input(variant.canvas)}."
    )


def describe_nms(manifest: Manifest) -> Iterator[str]:
    """Where NMS runs, and any limit of the graph's own."""
    if manifest.gives_candidates:
        yield "The graph ends at the candidates, and toolkit.load runs NMS. --nms puts it into the graph."
    if cut := next((each for each in manifest.variants if each.is_cut), None):
        has_nms_inside = manifest.nms_iou is not None and not manifest.gives_candidates
        taker = "NMS in the graph takes" if has_nms_inside else "The graph keeps"
        yield f"{taker} at most {cut.outputs[0].shape[0]:,} candidates of an image, the best ones."


def _input(canvas: Canvas) -> str:
    ranges = {} if any(canvas.mean) else {(1.0,) * 3: "in 0..1", (1 / 255,) * 3: "in 0..255"}
    mean, std = (",".join(f"{value:.3g}" for value in values) for values in (canvas.mean, canvas.std))
    fit = "stretched" if canvas.resize == "stretch" else "letterboxed"
    fit += " at the top left" * (canvas.resize == "letterbox" and not canvas.centred)
    fit += " with a mask" * canvas.masked + f" by the {canvas.filter} filter" * (canvas.filter != "bilinear")
    scale = ranges.get(canvas.std) or f"with mean {mean} and deviation {std}"
    return f"{'grey' if canvas.grey else 'BGR' if canvas.bgr else 'RGB'} {scale}, {fit}"


def describe_quantization(found: Quantization | None) -> Iterator[str]:
    if found is None:
        return
    inside = f"{found.convolutions} of {found.all_convolutions} convolutions"
    if (others := found.layers - found.convolutions) > 0:
        inside += f" and {others} other layers"
    if (calibration := found.calibration) is None:
        yield f"{inside} are in INT8, by the model's own quantizers."
        return
    yield f"{inside} are in INT8, with {calibration.arithmetic:.0%} of the arithmetic. The rest is FP16."
    yield (
        f"Calibrated on {calibration.images} images, and checked on {calibration.held_out} others, "
        f"where scores moved by {calibration.score_shift:+.3f} in the mean."
    )
    if calibration.returned:
        yield "These did harm, and went back to FP16:"
        yield from (f"  {name}" for name in calibration.returned)
    if calibration.arithmetic < 0.5:
        yield "Under half of the arithmetic is in INT8, so INT8 is unlikely to pay."
