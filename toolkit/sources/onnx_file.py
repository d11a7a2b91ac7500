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
from toolkit.sources.onnx_reading import image_input, read_onnx
from toolkit.sources.source import Source
from toolkit.sources.ultralytics import with_metadata
from toolkit.system.files import sha256


class OnnxNetwork(torch.nn.Module):
    """Runs the file an image at a time, whatever its own batch size."""

    def __init__(self, path: Path, batch: int) -> None:
        super().__init__()
        self.path, self.batch = path, batch
        self.session = cpu_session(path)
        self.names = [output.name for output in self.session.get_outputs()]
        # While the rest of the pipeline is traced: what to return, and what was passed in.
        self.stand_ins: Sequence[torch.Tensor] = ()
        self.received: torch.Tensor | None = None
        self.latest: list[torch.Tensor] = []

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.stand_ins:
            self.received = pixels
            return dict(zip(self.names, self.stand_ins, strict=True))
        name = self.session.get_inputs()[0].name
        runs = [self.session.run(None, {name: np.stack([image] * self.batch)}) for image in pixels.numpy()]
        if any(np.shape(output)[:1] != (self.batch,) for output in runs[0]):
            raise BadInput(f"An output of {self.path} has no batch axis. Export it without its own NMS.")
        self.latest = [torch.from_numpy(np.stack([o[0] for o in each])) for each in zip(*runs, strict=True)]
        return dict(zip(self.names, self.latest, strict=True))


def load_onnx(path: Path) -> Source:
    model = read_onnx(path)
    value = image_input(model, path)
    shape = [side if isinstance(side, int) else None for side in value.shape or ()]
    if value.dtype != ir.DataType.FLOAT or len(shape) != 4 or shape[1] not in (3, None):
        raise BadInput(
            f"{path} takes {value.dtype} {value.shape}, and wtk export needs float32 [batch, 3, H, W]. "
            f"Export it so, or build it as it is: wtk build-engine {path}"
        )
    try:
        network = OnnxNetwork(path, shape[0] or 1)
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load {path} ({summarise(error)}). Export it again.") from error
    tensors = (each.const_value for each in model.graph.initializers.values())
    files = {path, *(Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor))}
    source = Source(network, "".join(map(sha256, sorted(files))).encode())
    source = with_metadata(source, {key: _literal(text) for key, text in model.metadata_props.items()})
    return replace(source, size=(shape[2], shape[3])) if shape[2] and shape[3] else source


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
