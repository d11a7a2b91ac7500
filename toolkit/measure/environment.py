"""The facts about this machine that a report keeps."""

import platform
from pathlib import Path

from toolkit.measure.telemetry import driver_version
from toolkit.package.folder import Package
from toolkit.package.origins import without_folders
from toolkit.records.schema import Environment, Model
from toolkit.runtime.gpu.cuda import probe
from toolkit.system import versions
from toolkit.system.threads import cores

_LIBRARIES = (
    *("torch", "transformers", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx"),
    *("tensorrt-rtx-cu13", "polygraphy", "cuda-bindings", "nvidia-cudnn-cu13", "numpy"),
)


def describe_machine() -> Environment:
    gpu = probe()[0]
    return Environment(
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        cores=cores(),
        gpu=gpu,
        driver=driver_version() if gpu else None,
        versions=versions.installed(*_LIBRARIES),
    )


def describe_model(package: Package) -> Model:
    manifest = package.manifest
    return Model(
        name=without_folders(manifest.recipe).model,
        head=manifest.head,
        canvas=manifest.variants[0].canvas,
        onnx_sha256=manifest.onnx_sha256,
        further_sizes=manifest.sizes[1:],
        fixed_batch=manifest.fixed_batch,
        outgrows_fp16=manifest.outgrows_fp16,
    )


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
