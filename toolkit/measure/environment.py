"""The facts about this machine that a report keeps."""

import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from toolkit.measure.telemetry import driver_version
from toolkit.package.folder import Package
from toolkit.records.schema import Environment, Model
from toolkit.runtime.gpu.cuda import probe
from toolkit.system import versions
from toolkit.system.threads import cores

_LIBRARIES = (
    "torch",
    "transformers",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "tensorrt-rtx-cu13",
    "polygraphy",
    "cuda-bindings",
    "nvidia-cudnn-cu13",
    "numpy",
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


def describe_run(package: Package) -> dict[str, Any]:
    """When, where and on what model, as fields of a report."""
    manifest = package.manifest
    source = Path(manifest.recipe.model)
    return {
        "created": now(),
        "environment": describe_machine(),
        "model": Model(
            name=source.name if source.is_absolute() else manifest.recipe.model,
            head=manifest.head,
            canvas=manifest.canvas,
            onnx_sha256=manifest.onnx_sha256,
        ),
    }


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
