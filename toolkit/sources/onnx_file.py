"""An existing ONNX file as the network, with the same input, decoding and checks as any other model."""

import ast
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxruntime import InferenceSession

from toolkit.errors import BadInput, summarise
from toolkit.runtime.backends.ort_session import cpu_session
from toolkit.sources.onnx_floats import widen
from toolkit.sources.onnx_nms import OwnNms, cut_before_nms
from toolkit.sources.onnx_reading import SIZES_INPUT, image_input, own_quantization, read_onnx
from toolkit.sources.source import IMAGENET_MEAN, IMAGENET_STD, Cut, Source
from toolkit.sources.ultralytics import USUAL_IOU, with_metadata
from toolkit.system.files import sha256

_PADDLES = "scale_factor", "im_shape"  # PaddleDetection's further inputs
_PIXEL_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.UINT8


@dataclass(frozen=True)
class ImageInput:
    batch: int  # at which the file runs
    channels: int
    size: tuple[int, int] | None
    has_channels_last: bool
    dtype: ir.DataType


class OnnxNetwork(torch.nn.Module):
    """Runs the file an image at a time, whatever its own batch size."""

    def __init__(self, path: Path, form: ImageInput, graph: Path | bytes) -> None:
        super().__init__()
        self.path, self.form = path, form
        self.session = cpu_session(graph, threads=torch.get_num_threads())
        self.names = [output.name for output in self.session.get_outputs()]
        # While the rest of the pipeline is traced: what to return, and what was passed in.
        self.stand_ins: Sequence[torch.Tensor] = ()
        self.received: torch.Tensor | None = None
        self.latest: list[torch.Tensor] = []

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.stand_ins:
            self.received = pixels.permute(0, 2, 3, 1) if self.form.has_channels_last else pixels
            return dict(zip(self.names, self.stand_ins, strict=True))
        runs = [_run(self.session, self.form, image) for image in pixels.numpy()]
        if any(np.shape(output)[:1] != (self.form.batch,) for output in runs[0]):
            raise BadInput(
                f"An output of {self.path} has no batch axis. Export it without its post-processing."
            )
        self.latest = [torch.from_numpy(np.stack([o[0] for o in each])) for each in zip(*runs, strict=True)]
        return dict(zip(self.names, self.latest, strict=True))


def _run(session: InferenceSession, form: ImageInput, planes: np.ndarray) -> list[np.ndarray]:
    feed, pixels = {}, planes.transpose(1, 2, 0) if form.has_channels_last else planes
    for port in session.get_inputs():
        kind = port.type.removeprefix("tensor(").removesuffix(")")
        one = (
            np.array(_beside(port.name, planes.shape[1:]))
            if port.name in (SIZES_INPUT, *_PADDLES)
            else pixels
        )
        one = one.round() if kind == "uint8" else one
        feed[port.name] = np.stack([one] * form.batch).astype("float32" if kind == "float" else kind)
    return session.run(None, feed)


def network_graph(path: Path) -> tuple[ir.Model, ImageInput, OwnNms | None]:
    """The file's graph in FP32, and without any NMS of its own."""
    model = read_onnx(path)
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    model.graph.sort()
    pictures = [value for value in model.graph.inputs if value.shape and len(value.shape) == 4]
    image = pictures[0] if len(pictures) == 1 else image_input(model, path, SIZES_INPUT)
    form = _form(image, path)
    if form.dtype != ir.DataType.FLOAT:
        widen(model, image)
    options = _metadata(model).get("args")
    stated = None
    if isinstance(options, Mapping) and options.get("nms") is True:
        stated = OwnNms("NMS", options.get("iou") or USUAL_IOU, bool(options.get("agnostic_nms")))
    nms = cut_before_nms(model, path, stated)
    for value in [value for value in model.graph.inputs if value.name in _PADDLES and form.size]:
        value.const_value = ir.tensor(
            np.array([_beside(str(value.name), form.size or ())] * form.batch, np.float32), name=value.name
        )
        value.shape = ir.Shape([form.batch, 2])
        model.graph.inputs.remove(value)
        model.graph.register_initializer(value)
    image_input(model, path, SIZES_INPUT)  # which refuses any other that is left
    return model, form, nms


def _beside(name: str, size: Sequence[int]) -> Sequence[int]:
    """For an input that tells the graph of the image. Its boxes are then in the canvas's pixels."""
    return {SIZES_INPUT: size[::-1], "im_shape": size, "scale_factor": (1, 1)}[name]


def _form(image: ir.Value, path: Path) -> ImageInput:
    shape = [side if isinstance(side, int) and side > 0 else None for side in image.shape or ()]
    if image.dtype in _PIXEL_TYPES and len(shape) == 4:
        batch, *sides = shape
        is_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
        channels, height, width = (sides[2], *sides[:2]) if is_last else sides
        if channels in (1, 3, None):
            return ImageInput(
                batch or 1, channels or 3, (height, width) if height and width else None, is_last, image.dtype
            )
    raise BadInput(
        f"{path} takes {image.dtype} {image.shape}. wtk export needs images of 1 or 3 channels, first or "
        f"last, in FP32, FP16 or uint8. Export it so, or build it as it is: wtk build-engine {path}"
    )


def load_onnx(path: Path) -> Source:
    model, form, nms = network_graph(path)
    whole = read_onnx(path).graph
    tensors = (each.const_value for each in whole.initializers.values())
    is_paddles = any(value.name in _PADDLES for value in whole.inputs)
    files = {path, *(Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor))}
    quantization = own_quantization(model, path)
    graph: Path | bytes = path
    try:
        if nms or is_paddles or form.dtype != ir.DataType.FLOAT:
            graph = ir.to_proto(ir.external_data.load_to_model(model)).SerializeToString()
        network = OnnxNetwork(path, form, graph)
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load {path} ({summarise(error)}). Export it again.") from error
    source = Source(network, "".join(map(sha256, sorted(files))).encode(), quantization=quantization)
    source = with_metadata(_with_own_nms(source, nms, path, form) if nms else source, _metadata(model), path)
    source = replace(source, channels=form.channels, takes_bytes=form.dtype == ir.DataType.UINT8)
    if form.size:
        source = replace(source, size=form.size, is_size_fixed=True)
    if is_paddles:
        source = replace(source, resize="stretch", usually_normalised="PaddleDetection")
    return _with_family(source, network)


def _with_own_nms(source: Source, nms: OwnNms, path: Path, form: ImageInput) -> Source:
    whole = functools.cache(functools.partial(cpu_session, path, threads=torch.get_num_threads()))

    def run_whole(pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        arrays = _run(whole(), form, pixels[0].numpy())
        is_batched = any(each.ndim > 2 for each in arrays)  # or else one list holds every image's boxes
        first = (each[:1] if is_batched and each.shape[:1] == (form.batch,) else each for each in arrays)
        named = zip(whole().get_outputs(), first, strict=True)
        return {port.name: torch.from_numpy(array) for port, array in named}

    return replace(
        source,
        cut=Cut(nms.operator, run_whole),
        nms_iou=nms.iou,
        is_agnostic=nms.is_agnostic,
        multi_label=nms.multi_label,
        box_format=nms.box_format,
        background=nms.background,
    )


def _with_family(source: Source, network: OnnxNetwork) -> Source:
    """What the official exporters' input and output names say about preprocessing."""
    inputs = [port.name for port in network.session.get_inputs()]
    outputs = {port.name: port.type for port in network.session.get_outputs()}
    if SIZES_INPUT in inputs:
        return replace(source, resize="stretch", stride=None)
    # MMDeploy has the same names, with integer labels.
    if "dets" in outputs and "float" in outputs.get("labels", "") and source.head is None:
        source = replace(source, logits="detr-sigmoid")
        if inputs == ["input"]:
            return replace(source, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        return replace(source, usually_normalised="RF-DETR")
    return source


def _metadata(model: ir.Model) -> dict[str, object]:
    return {key: _literal(text) for key, text in model.metadata_props.items()}


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return text
