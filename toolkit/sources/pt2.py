"""`.pt2` files, saved by `torch.export.save`."""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from toolkit.errors import BadInput, summarise
from toolkit.runtime.backends.torch_program import runnable
from toolkit.sources.checkpoint import untrusted
from toolkit.sources.source import Source
from toolkit.system.files import sha256


class _Program(torch.nn.Module):
    def __init__(self, program: torch.nn.Module) -> None:
        super().__init__()
        self.program = program

    def train(self, mode: bool = True) -> "_Program":
        self.training = mode  # a program's mode was fixed at export, and it refuses to be told
        return self

    def forward(self, pixels: torch.Tensor) -> object:
        return self.program(pixels)


def load_exported(path: Path, members: list[str], device: str, trust_pickle: bool) -> Source:
    if any("/aotinductor/" in name for name in members):
        raise BadInput(f"{path} is compiled by AOTInductor. Give the file that torch.export.save wrote.")
    if not trust_pickle and any("custom_obj_" in name or "opaque_obj_" in name for name in members):
        raise untrusted(path, "custom objects")
    # torch.export.load has no such argument, and falls back to full unpickling by itself.
    guard = {} if trust_pickle else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    try:
        with mock.patch.dict(os.environ, guard), path.open("rb") as file:
            program = torch.export.load(file)
    except pickle.UnpicklingError as error:
        raise untrusted(path, "Python objects") from error
    except Exception as error:
        raise BadInput(
            f"PyTorch cannot load {path} ({summarise(error)}). Save it again with this release of torch."
        ) from error
    names = program.graph_signature.user_inputs
    shapes: list[Sequence[object]] = [
        getattr(node.meta["val"], "shape", ()) for node in program.graph.nodes if node.name in names
    ]
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise BadInput(
            f"{path} takes {[list(s) for s in shapes]}. Export it with one [batch, 3, H, W] input."
        )
    batch, _, height, width = shapes[0]
    if isinstance(batch, int):
        raise BadInput(
            f"The batch size of {path} is frozen at {batch}. Export it again from an example of two images, "
            "with dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)."
        )
    size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return Source(_Program(runnable(program, device)), sha256(path).encode(), size=size, is_size_fixed=True)
