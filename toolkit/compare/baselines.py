"""Each backend called as its own tutorial calls it, stalls and all."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from toolkit.package.folder import Package
from toolkit.package.manifest import Variant
from toolkit.package.origins import located
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.interface import PLAIN, Backend, Batch, Order
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.choice import Choice
from toolkit.runtime.engines import whole_engine
from toolkit.runtime.gpu import cuda
from toolkit.runtime.loading import Mark, start_device

if TYPE_CHECKING:
    from toolkit.sources.source import Source


def open_plain(package: Package, choice: Choice, mark: Mark, from_source: bool) -> Backends:
    if choice.backend == "torch":
        return _open_torch(package, choice, mark, from_source)
    open_one = _open_ort if choice.backend == "ort" else PolygraphyBackend
    return Backends(package.manifest, lambda each: open_one(package, each, choice, mark), mark)


def _open_torch(package: Package, choice: Choice, mark: Mark, from_source: bool) -> Backends:
    from toolkit.runtime.backends.torch import TorchModuleBackend, packaged_forward, start_cuda

    start_device(choice, mark, start_cuda)
    if from_source:
        from toolkit.sources.loading import load_source

        return open_source(load_source(located(package.manifest), choice.device), package, choice, mark)

    def open_one(variant: Variant) -> Backend:
        assert variant.torch
        forward = packaged_forward(package.exported(variant.torch), choice.device, choice.precision)
        return TorchModuleBackend(forward, choice.device)

    return Backends(package.manifest, open_one, mark)


def open_source(source: "Source", package: Package, choice: Choice, mark: Mark) -> Backends:
    """The user's own model, with wtk's steps around it."""
    import torch

    from toolkit.export.module import reassemble
    from toolkit.runtime.backends.torch import TorchModuleBackend

    def open_one(variant: Variant) -> Backend:
        pipeline = reassemble(source, package.manifest, variant).to(choice.device)
        if choice.precision == "fp16":
            pipeline.network.half()
            pipeline.input_dtype = torch.float16
        return TorchModuleBackend(pipeline, choice.device)

    return Backends(package.manifest, open_one, mark)


def _open_ort(package: Package, variant: Variant, choice: Choice, mark: Mark) -> Backend:
    from toolkit.runtime.backends.ort import OrtSessionBackend
    from toolkit.runtime.backends.ort_session import cpu_session, cuda_session, load_cuda_libraries

    start_device(choice, mark, load_cuda_libraries)
    model = package.onnx(variant, choice.precision)
    return OrtSessionBackend((cuda_session if choice.device == "cuda" else cpu_session)(model), variant)


class PolygraphyBackend(Backend):
    """Polygraphy's TrtRunner on an engine with one profile."""

    def __init__(self, package: Package, variant: Variant, choice: Choice, mark: Mark) -> None:
        super().__init__()
        self._variant = variant
        mark("imports")
        record = whole_engine(package, variant, choice.precision, "plain")
        self._smallest = record.batches[0]
        mark("load")
        polygraphy = trt_library.import_library(record.library).polygraphy()
        start_device(choice, mark, expose_cudart)
        engine = polygraphy.engine_from_bytes((package.folder / record.plan.file).read_bytes())
        self._runner = polygraphy.TrtRunner(engine)
        self._runner.activate()

    def run(self, batch: Batch, order: Order = PLAIN) -> Sequence[np.ndarray]:
        if len(batch) < self._smallest:  # a call of mixed shapes was split
            batch = [*batch, *[batch[0]] * (self._smallest - len(batch))]
        outputs = self._runner.infer({self._variant.input.name: np.asarray(batch)})
        return [outputs[spec.name] for spec in self._variant.outputs]

    def close(self) -> None:
        self._runner.deactivate()


def expose_cudart() -> None:
    """Polygraphy searches LD_LIBRARY_PATH, and not the folder where pip puts CUDA 13."""
    folders = [str(Path(path).parent) for path in cuda.preload("cudart")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([*folders, os.environ.get("LD_LIBRARY_PATH", "")])
