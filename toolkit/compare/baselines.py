"""Each backend called as its own tutorial calls it, stalls and all."""

import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from toolkit.package.folder import Package
from toolkit.package.literals import Device
from toolkit.package.manifest import Recipe
from toolkit.records.schema import RowKey
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.interface import Backend, Batch
from toolkit.runtime.backends.variants import open_each
from toolkit.runtime.choice import Choice
from toolkit.runtime.engines import whole_engine
from toolkit.runtime.gpu import cuda
from toolkit.runtime.loading import Mark, start_device
from toolkit.sources.spec import classify

if TYPE_CHECKING:
    from toolkit.sources.source import Source


def preload(package: Package, row: RowKey, mark: Mark, from_source: bool) -> None:
    """The part of a start that needs no GPU, so that it can go on during the row before."""
    importlib.import_module(f"toolkit.runtime.backends.{row.backend}")
    mark("imports")
    recipe = package.manifest.recipe
    # A user's own code may start CUDA as it loads.
    if (
        (row.backend, row.mode) == ("torch", "plain")
        and from_source
        and classify(recipe.model) == "huggingface"
    ):
        _source(recipe, "cpu")
        mark("load")


@functools.cache
def _source(recipe: Recipe, device: Device) -> "Source":
    from toolkit.sources.loading import load_source

    if device == "cuda" and classify(recipe.model) == "huggingface":
        return _source(recipe, "cpu")  # its pipeline is moved as a whole
    return load_source(recipe, device)


def open_plain(package: Package, choice: Choice, mark: Mark, from_source: bool) -> Backend:
    if choice.backend == "torch":
        return _open_torch(package, choice, mark, from_source)
    open_one = _open_ort if choice.backend == "ort" else PolygraphyBackend
    return open_each(package, lambda each: open_one(each, choice, mark), mark)


def _open_torch(package: Package, choice: Choice, mark: Mark, from_source: bool) -> Backend:
    import torch

    from toolkit.export.module import reassemble
    from toolkit.runtime.backends.torch import TorchModuleBackend, packaged_forward, start_cuda

    start_device(choice, mark, start_cuda)
    source = _source(package.manifest.recipe, choice.device) if from_source else None

    def open_one(each: Package) -> Backend:
        if source is None:
            assert each.manifest.torch
            forward = packaged_forward(each.exported(each.manifest.torch), choice.device, choice.precision)
            return TorchModuleBackend(forward, choice.device)
        pipeline = reassemble(source, each.manifest).to(choice.device)
        if choice.precision == "fp16":
            pipeline.network.half()
            pipeline.input_dtype = torch.float16
        return TorchModuleBackend(pipeline, choice.device)

    return open_each(package, open_one, mark)


def _open_ort(package: Package, choice: Choice, mark: Mark) -> Backend:
    from toolkit.runtime.backends.ort import OrtSessionBackend
    from toolkit.runtime.backends.ort_session import cpu_session, cuda_session, load_cuda_libraries

    start_device(choice, mark, load_cuda_libraries)
    session = (cuda_session if choice.device == "cuda" else cpu_session)(package.onnx(choice.precision))
    return OrtSessionBackend(session, package.manifest)


class PolygraphyBackend(Backend):
    """Polygraphy's TrtRunner on an engine with one profile."""

    def __init__(self, package: Package, choice: Choice, mark: Mark) -> None:
        super().__init__()
        self._manifest = package.manifest
        mark("imports")
        record = whole_engine(package, choice.precision, "plain")
        self._smallest = record.batches[0]
        mark("load")
        polygraphy = trt_library.import_library(record.library).polygraphy()
        start_device(choice, mark, expose_cudart)
        engine = polygraphy.engine_from_bytes((package.folder / record.plan.file).read_bytes())
        self._runner = polygraphy.TrtRunner(engine)
        self._runner.activate()

    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        if len(batch) < self._smallest:  # a call of mixed shapes was split
            batch = [*batch, *[batch[0]] * (self._smallest - len(batch))]
        outputs = self._runner.infer({self._manifest.input.name: np.asarray(batch)})
        return [outputs[spec.name] for spec in self._manifest.outputs]

    def close(self) -> None:
        self._runner.deactivate()


def expose_cudart() -> None:
    """Polygraphy searches LD_LIBRARY_PATH, and not the folder where pip puts CUDA 13."""
    folders = [str(Path(path).parent) for path in cuda.preload("cudart")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([*folders, os.environ.get("LD_LIBRARY_PATH", "")])
