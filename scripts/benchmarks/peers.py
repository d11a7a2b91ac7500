"""Each way to run a detector from Python, as a function from a uint8 batch to each image's boxes.

All are FP16. Those that give only tensors get wtk's decoding, NMS and unpacking, so the work is the same.
"""

import numpy as np

from toolkit.accuracy.matching import THRESHOLD
from toolkit.compare.baselines import PolygraphyBackend, expose_cudart, open_plain
from toolkit.package.folder import Package
from toolkit.package.origins import located
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.choice import Choice
from toolkit.runtime.gpu.cuda import Stream
from toolkit.runtime.loading import as_detector
from toolkit.system.progress import silent

MAX_BATCH = 8


def _choice(backend):
    return Choice(backend, "fp16", "cuda", MAX_BATCH)


def _around(runner, package, backend):
    return as_detector(Backends(package.manifest, lambda _: runner), package, _choice(backend))


def polygraphy(package: Package):
    return as_detector(open_plain(package, _choice("trt"), silent, False), package, _choice("trt"))


class RunnerForEachProfile(PolygraphyBackend):
    def __init__(self, package: Package):
        (self._variant,) = package.manifest.variants
        self.notes, self._smallest, record = [], 1, self._variant.engine("fp16")
        library = trt_library.import_library(record.library)
        backend, self._stream = library.polygraphy(), Stream()
        expose_cudart()
        self._stream.__enter__()
        self._engine = backend.engine_from_bytes((package.folder / record.plan.file).read_bytes())
        self._contexts = trt_library.Contexts(library, self._engine)
        if library.compiles_at_load:
            self._contexts.load_kernels((package.folder / record.cache.file).read_bytes())
        scratch, self.runners = self._stream.device_memory(self._engine.device_memory_size_v2), {}
        for index, profile in enumerate(record.profiles):
            context = self._contexts.create()
            self.runners[profile.opt] = backend.TrtRunner(context, optimization_profile=index)
            self.runners[profile.opt].activate()
            context.set_device_memory(scratch, self._engine.device_memory_size_v2)

    def run(self, batch, thresholds=()):
        self._runner = self.runners[len(batch)]
        return super().run(batch)

    def close(self):
        pass  # the process ends


def polygraphy_on_wtks_engine(package: Package):
    return _around(RunnerForEachProfile(package), package, "trt")


def onnx_runtime(package: Package):
    return as_detector(open_plain(package, _choice("ort"), silent, False), package, _choice("ort"))


def _pytorch(package: Package, optimise):
    import torch

    from toolkit.export.module import reassemble
    from toolkit.runtime.backends.torch import TorchModuleBackend
    from toolkit.sources.loading import load_source

    pipeline = reassemble(
        load_source(located(package.manifest), "cuda"), package.manifest, *package.manifest.variants
    ).cuda()
    pipeline.network.half().to(memory_format=torch.channels_last)
    pipeline.input_dtype = torch.float16
    example = torch.zeros(2, *package.manifest.variants[0].input.shape, dtype=torch.uint8, device="cuda")
    with torch.no_grad():
        pipeline(example)  # fills what the model caches, such as anchors
        forward = optimise(pipeline.eval(), example)
    return _around(TorchModuleBackend(forward, "cuda"), package, "torch")


def torchscript(package: Package):
    import torch

    def traced(pipeline, example):
        return torch.jit.freeze(torch.jit.trace(pipeline, example, check_trace=False))

    return _pytorch(package, traced)


class _AnyShape:
    def __ne__(self, other):
        return False


def _keep_anchors(pipeline):
    """Ultralytics' head makes its anchors again at each new batch size, which would break the graph."""
    for part in pipeline.modules():
        if hasattr(part, "anchors") and hasattr(part, "shape"):
            part.shape = _AnyShape()
    return pipeline


def torch_compile(package: Package):
    import torch

    return _pytorch(
        package, lambda pipeline, _: torch.compile(_keep_anchors(pipeline), mode="reduce-overhead")
    )


def ultralytics(package: Package):
    from ultralytics import YOLO

    from toolkit.runtime.detections import Detections

    manifest = package.manifest
    model = YOLO(located(manifest).model)
    options = {"imgsz": manifest.variants[0].canvas.height, "conf": THRESHOLD, "iou": manifest.nms_iou}

    def detect(batch):
        results = model.predict(list(batch), quantize=16, device=0, verbose=False, **options)
        tables = (result.boxes.data.cpu().numpy() for result in results)
        return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32)) for table in tables]

    return detect


PEERS = {
    "Polygraphy, one profile": polygraphy,
    "Polygraphy, wtk's engine": polygraphy_on_wtks_engine,
    "ONNX Runtime CUDA": onnx_runtime,
    "TorchScript": torchscript,
    "torch.compile": torch_compile,
    "Ultralytics predict": ultralytics,
}
