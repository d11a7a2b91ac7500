"""Each way to run a detector from Python, as a function from a uint8 batch to each image's boxes.

All are FP16. Those that give only tensors get wtk's decoding and unpacking, so the work is the same. They are
timed with wtk's NMS on the CPU and with torchvision's on the GPU, and the faster counts.
"""

from types import SimpleNamespace

import numpy as np

from toolkit.accuracy.matching import THRESHOLD
from toolkit.compare.baselines import PolygraphyBackend, expose_cudart, open_plain
from toolkit.package.folder import Package
from toolkit.package.origins import located
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.choice import Choice
from toolkit.runtime.gpu.cuda import Stream
from toolkit.runtime.loading import as_detector
from toolkit.runtime.nms import Final, rule_in
from toolkit.system.progress import silent

MAX_BATCH = 8


def _choice(backend):
    return Choice(backend, "fp16", "cuda", MAX_BATCH)


def torchvision_nms(candidates, rule, thresholds):
    """From `[images, rows, 6]` on the GPU."""
    from torchvision.ops import batched_nms

    kept, passed = [], []
    for rows, least in zip(candidates, thresholds, strict=False):
        rows = rows[rows[:, 4] >= least]
        kept.append(rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5] * (not rule.is_agnostic), rule.iou)])
        passed.append(len(rows))
    table = np.zeros((len(kept), max(map(len, kept)), 6), np.float32)
    for image, rows in zip(table, kept, strict=True):
        image[: len(rows)] = rows.cpu().numpy()
    arrays = table[..., :4], table[..., 4], table[..., 5].astype(np.int32)
    return Final(np.array(list(map(len, kept))), np.array(passed), arrays)


class GpuNms(Backend):
    """A peer, whose candidates can stay on the GPU. `on_gpu` gives them from a batch that is there."""

    is_offered = is_on = False  # a process has one peer

    def __init__(self, peer, on_gpu, manifest):
        super().__init__()
        self._peer, self._on_gpu = peer, on_gpu
        self._rule = rule_in(manifest)
        GpuNms.is_offered = manifest.gives_candidates

    def run(self, batch, order):
        if not self.is_on:
            return self._peer.run(batch)
        import torch

        with torch.no_grad():
            candidates = self._on_gpu(torch.from_numpy(np.asarray(batch)).cuda())
            return torchvision_nms(candidates, self._rule, order.thresholds)

    def close(self):
        pass  # the process ends


def _around(peer, on_gpu, package, backend):
    runner = GpuNms(peer, on_gpu, package.manifest)
    return as_detector(Backends(package.manifest, lambda _: runner), package, _choice(backend))


def infer_on_gpu(runner, variant, images):
    import torch

    torch.cuda.current_stream().synchronize()  # Polygraphy has a stream of its own
    rows = runner.infer({variant.input.name: images}, copy_outputs_to_host=False)[variant.outputs[0].name]
    if isinstance(rows, torch.Tensor):
        return rows
    # A runner that was first fed with NumPy keeps buffers of its own kind.
    view = {"shape": tuple(rows.shape), "typestr": "<f4", "data": (rows.ptr, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=view), device="cuda")


def polygraphy(package: Package):
    (variant,), peer = package.manifest.variants, open_plain(package, _choice("trt"), silent, False).at(0)
    return _around(peer, lambda images: infer_on_gpu(peer._runner, variant, images), package, "trt")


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

    def run(self, batch):
        self._runner = self.runners[len(batch)]
        return super().run(batch)

    def close(self):
        pass  # the process ends


def polygraphy_on_wtks_engine(package: Package):
    (variant,), peer = package.manifest.variants, RunnerForEachProfile(package)
    return _around(
        peer, lambda images: infer_on_gpu(peer.runners[len(images)], variant, images), package, "trt"
    )


def onnx_runtime(package: Package):
    (variant,), peer = package.manifest.variants, open_plain(package, _choice("ort"), silent, False).at(0)

    def on_gpu(images):
        import torch

        candidates, io = (
            torch.empty(len(images), *variant.outputs[0].shape, device="cuda"),
            peer._session.io_binding(),
        )
        io.bind_input(variant.input.name, "cuda", 0, np.uint8, images.shape, images.data_ptr())
        io.bind_output(
            variant.outputs[0].name, "cuda", 0, np.float32, candidates.shape, candidates.data_ptr()
        )
        torch.cuda.current_stream().synchronize()
        peer._session.run_with_iobinding(io)
        return candidates

    return _around(peer, on_gpu, package, "ort")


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
    return _around(TorchModuleBackend(forward, "cuda"), lambda images: forward(images)[0], package, "torch")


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
