"""Move the weights of several graphs into one file, which holds each tensor once."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

_LEAST_BYTES = 1024  # shape inference must read small tensors, and only finds those in the graph
_ALIGNMENT = 64


def share_weights(paths: Sequence[Path], targets: Sequence[Path], weights: Path) -> None:
    """Write each graph to its target. The targets and `weights` are in one folder."""
    offsets: dict[bytes, int] = {}
    with weights.open("wb") as file:
        for path, target in zip(paths, targets, strict=True):
            model = ir.load(path)
            for name, value in model.graph.initializers.items():
                if (tensor := value.const_value) is None or tensor.nbytes < _LEAST_BYTES:
                    continue
                content = tensor.tobytes()
                if (digest := hashlib.sha256(content).digest()) not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[digest] = file.tell()
                    file.write(content)
                value.const_value = ir.ExternalTensor(
                    weights.name,
                    offsets[digest],
                    len(content),
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=name,
                )
            ir.save(model, target)
