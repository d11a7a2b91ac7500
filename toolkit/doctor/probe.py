"""The tiny network that every backend is tried on: a convolution, a ReLU and a matrix product."""

import shutil
from pathlib import Path

import numpy as np

from toolkit.images.finding import SAMPLES
from toolkit.package.folder import MANIFEST, describe
from toolkit.package.manifest import Graph, Manifest, Recipe, TensorSpec, Variant

# Kept as a file, since a serving host has no library to write one. scripts/make-probe makes it.
ONNX = SAMPLES / "probe.onnx"


def _wave(*shape: int) -> np.ndarray:
    return np.sin(np.arange(np.prod(shape)) ** 2 % 97).reshape(shape).astype(np.float32)


INPUT, KERNEL, MATRIX = _wave(3, 18, 18), _wave(8, 3, 3, 3), _wave(16, 8)


def expected() -> np.ndarray:
    patches = np.lib.stride_tricks.sliding_window_view(INPUT, (3, 3), axis=(1, 2))
    return np.maximum(np.einsum("chwij,ocij->ohw", patches, KERNEL), 0) @ MATRIX


def make_package(folder: Path) -> None:
    model = Path(shutil.copyfile(ONNX, folder / "model.fp32.onnx"))
    variant = Variant(
        canvas=None,
        input=TensorSpec(name="x", dtype="float32", shape=INPUT.shape),
        outputs=(TensorSpec(name="y", dtype="float32", shape=expected().shape),),
        graphs={"fp32": Graph(onnx=describe(model))},
    )
    manifest = Manifest(
        versions={}, recipe=Recipe(model=ONNX.name), fingerprint="", head="raw", variants=(variant,)
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json())
