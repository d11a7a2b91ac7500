"""An existing ONNX file as the network, with the same input, decoding and checks as any other model."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from toolkit.errors import BadInput, summarise
from toolkit.runtime.backends.ort_session import cpu_session
from toolkit.sources.onnx_reading import SIZES_INPUT, image_input, own_quantization, read_onnx
from toolkit.sources.source import IMAGENET_MEAN, IMAGENET_STD, Source
from toolkit.sources.ultralytics import with_metadata
from toolkit.system.files import sha256


class OnnxNetwork(torch.nn.Module):
    """Runs the file an image at a time, whatever its own batch size."""

    def __init__(self, path: Path, batch: int) -> None:
        super().__init__()
        self.path, self.batch = path, batch
        self.session = cpu_session(path, threads=torch.get_num_threads())
        self.names = [output.name for output in self.session.get_outputs()]
        # While the rest of the pipeline is traced: what to return, and what was passed in.
        self.stand_ins: Sequence[torch.Tensor] = ()
        self.received: torch.Tensor | None = None
        self.latest: list[torch.Tensor] = []

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.stand_ins:
            self.received = pixels
            return dict(zip(self.names, self.stand_ins, strict=True))
        runs = [self.session.run(None, self._feed(image)) for image in pixels.numpy()]
        if any(np.shape(output)[:1] != (self.batch,) for output in runs[0]):
            raise BadInput(f"An output of {self.path} has no batch axis. Export it without its own NMS.")
        self.latest = [torch.from_numpy(np.stack([o[0] for o in each])) for each in zip(*runs, strict=True)]
        return dict(zip(self.names, self.latest, strict=True))

    def _feed(self, image: np.ndarray) -> dict[str, np.ndarray]:
        feed = {}
        for port in self.session.get_inputs():
            kind = port.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
            one = np.array(image.shape[:0:-1], kind) if port.name == SIZES_INPUT else image
            feed[port.name] = np.stack([one] * self.batch)
        return feed


def load_onnx(path: Path) -> Source:
    model = read_onnx(path)
    value = image_input(model, path, SIZES_INPUT)
    shape = [side if isinstance(side, int) else None for side in value.shape or ()]
    if value.dtype != ir.DataType.FLOAT or len(shape) != 4 or shape[1] not in (3, None):
        raise BadInput(
            f"{path} takes {value.dtype} {value.shape}, and wtk export needs float32 [batch, 3, H, W]. "
            f"Export it so, or build it as it is: wtk build-engine {path}"
        )
    quantization = own_quantization(model, path)
    try:
        network = OnnxNetwork(path, shape[0] or 1)
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load {path} ({summarise(error)}). Export it again.") from error
    tensors = (each.const_value for each in model.graph.initializers.values())
    files = {path, *(Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor))}
    source = Source(network, "".join(map(sha256, sorted(files))).encode(), quantization=quantization)
    source = with_metadata(source, {key: _literal(text) for key, text in model.metadata_props.items()}, path)
    if shape[2] and shape[3]:
        source = replace(source, size=(shape[2], shape[3]), is_size_fixed=True)
    return _with_family(source, network)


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


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return text
