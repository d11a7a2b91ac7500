"""What runs inside a backend's own process. Facts go first, so that a crash or a hang still leaves them."""

import importlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from toolkit.doctor import probe
from toolkit.doctor.schema import FirstInference
from toolkit.errors import CheckFailed
from toolkit.measure import sampling
from toolkit.measure.stopwatch import Stopwatch
from toolkit.package.folder import open_package
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.choice import Choice
from toolkit.runtime.loading import Mark, open_backend, start_device
from toolkit.runtime.nms import Final
from toolkit.system import versions
from toolkit.system.progress import Progress


@dataclass(frozen=True)
class TrialJob:
    trial: FirstInference  # what is known so far
    folder: Path


def try_backend(job: TrialJob, progress: Progress) -> Iterator[FirstInference]:
    watch, trial = Stopwatch(), job.trial
    choice = Choice(trial.backend, "fp32", trial.device, 1)
    progress("importing")
    yield (
        trial := {"torch": _describe_torch, "ort": _describe_ort, "trt": describe_trt}[trial.backend](trial)
    )
    progress("loading a tiny network")
    if choice.backend == "torch":
        runner = _open_torch(choice, watch.mark)
    else:
        runner = open_backend(open_package(job.folder), choice, watch.mark, use_cache=False).at(0)
    watch.mark("load")
    runner.prepare([1], progress)
    watch.mark("prepare")
    progress("running it")
    outputs = runner.run([probe.INPUT])
    assert not isinstance(outputs, Final)
    found = np.array(outputs[0][0])
    watch.mark("first_result")
    # TF32 keeps three digits.
    if not (error := np.abs(found - probe.expected()).max() / np.abs(probe.expected()).max()) < 0.01:
        raise CheckFailed(f"Its result is wrong by {error:.0%} of the largest value.")
    warm = sampling.sample(lambda _: runner.run([probe.INPUT]), [1], sampling.QUICK, lambda: None)
    yield (trial := trial.model_copy(update={"cold": watch.cold(), "warm_ms": median(warm)}))
    if (choice.backend, choice.device) == ("torch", "cuda"):
        progress("timing FP16")
        yield trial.model_copy(update={"fp16_speedup": _fp16_speedup()})


def _describe_torch(trial: FirstInference) -> FirstInference:
    import torch

    # get_arch_list would start CUDA, and gives nothing where that fails.
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    build = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    return trial.model_copy(update={**build, "architectures": tuple(flags.split())})


def _describe_ort(trial: FirstInference) -> FirstInference:
    import onnxruntime as ort

    build = importlib.import_module("onnxruntime.capi.build_and_package_info")
    cuda = getattr(build, "cuda_version", None) or None
    return trial.model_copy(update={"version": ort.__version__, "cuda": cuda})


def describe_trt(trial: FirstInference) -> FirstInference:
    """From the wheels' names, since a library that does not load still has those."""
    name = trt_library.choose()
    wheels = versions.matching(rf"{name}(-cu[0-9]+(-bindings)?)?")
    majors = (re.search(r"-cu([0-9]+)", wheel) for wheel in wheels)
    version = next(iter(wheels.values()), None) or trt_library.import_library(name).version
    cuda = next((found[1] for found in majors if found), None)
    return trial.model_copy(update={"library": name, "version": version, "cuda": cuda})


def _open_torch(choice: Choice, mark: Mark) -> Backend:
    import torch

    from toolkit.runtime.backends.torch import TorchModuleBackend, start_cuda

    start_device(choice, mark, start_cuda)
    kernel, matrix = (torch.from_numpy(each).to(choice.device) for each in (probe.KERNEL, probe.MATRIX))
    return TorchModuleBackend(lambda batch: [torch.conv2d(batch, kernel).relu() @ matrix], choice.device)


def _fp16_speedup() -> float:
    import torch

    def product_ms(dtype: torch.dtype) -> float:
        matrix = torch.randn(2048, 2048, device="cuda", dtype=dtype)

        def multiply(_: int) -> None:
            torch.mm(matrix, matrix)
            torch.cuda.synchronize()

        return median(sampling.sample(multiply, [1], sampling.QUICK, lambda: None))

    return round(product_ms(torch.float32) / product_ms(torch.float16), 2)
