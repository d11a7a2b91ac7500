"""The facts of this machine, and a trial of each backend under the user's own settings."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from toolkit import __version__
from toolkit.doctor import probe
from toolkit.doctor.schema import Cache, Checkup, FirstInference
from toolkit.doctor.worker import TrialJob, describe_trt, try_backend
from toolkit.engine.run import build_engine
from toolkit.errors import WtkError
from toolkit.measure import telemetry
from toolkit.measure.environment import describe_machine
from toolkit.package.literals import BackendName, Device
from toolkit.runtime.choice import PACKAGES, lacks
from toolkit.runtime.gpu import copier, cuda
from toolkit.system import versions
from toolkit.system.privacy import without_home
from toolkit.system.progress import Progress, prefixed
from toolkit.system.scratch import scratch_folder
from toolkit.system.subprocesses import follow_worker

_LIBRARIES = (
    r"torch|torchvision|transformers|ultralytics|onnx|onnxruntime.*|tensorrt(-rtx)?(-cu[0-9]+)?|polygraphy|"
    r"cuda-bindings|nvidia-(cudnn|cublas|cuda-runtime)(-cu[0-9]+)?|nvidia-ml-py|numpy|pillow"
)
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_PATH",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_FORCE_JIT",
    "CUDA_MODULE_LOADING",
    "CUDA_LAUNCH_BLOCKING",
    "LD_LIBRARY_PATH",
)


def examine(
    backends: Sequence[BackendName], device: Device, patience_s: float, progress: Progress
) -> Checkup:
    """Ctrl-C ends it with the trials that are done."""
    libraries = {"wtk": __version__, **versions.matching(_LIBRARIES)}
    facts = {"versions": libraries, "driver": telemetry.driver_version()}
    checkup = Checkup(
        environment=describe_machine().model_copy(update=facts),
        no_gpu=cuda.probe()[1] or None,
        old_gpu=cuda.old_gpu(),
        old_driver=cuda.old_driver(),
        gpus=[name for name, _ in telemetry.cards()],
        variables={name: without_home(os.environ[name]) for name in _VARIABLES if name in os.environ},
        cache=Cache(
            path=without_home(str(_cache_folder())), writable=_cache_is_writable(), used_mb=_cache_mb()
        ),
        has_copier=copier.library() is not None,
    )
    trials = []
    with suppress(KeyboardInterrupt), scratch_folder() as folder:
        probe.make_package(folder)
        for backend in backends:
            trials.append(_try(backend, device, folder, patience_s, prefixed(progress, backend)))
    return checkup.model_copy(update={"trials": tuple(trials), "complete": len(trials) == len(backends)})


def _try(
    backend: BackendName, device: Device, folder: Path, patience_s: float, progress: Progress
) -> FirstInference:
    if reason := lacks(backend, device):
        return FirstInference(backend=backend, device=device, status="skipped", reason=reason)
    steps = [FirstInference(backend=backend, device=device, status="ok", library=PACKAGES.get(backend))]
    before = _cache_mb()
    try:
        if backend == "trt":
            steps.append(describe_trt(steps[-1]))
            engine, _ = build_engine(folder, "fp32", [1], "tuned", progress, patience_s)
            steps.append(steps[-1].model_copy(update={"build_s": engine.build_s}))
        follow_worker(try_backend, TrialJob(steps[-1], folder), steps.append, progress, patience_s)
    except WtkError as error:
        steps.append(steps[-1].model_copy(update={"status": "failed", "reason": without_home(str(error))}))
    return steps[-1].model_copy(update={"compiled_mb": round(max(0, _cache_mb() - before), 1)})


def _cache_folder() -> Path:
    return Path(os.environ.get("CUDA_CACHE_PATH") or os.path.expanduser("~/.nv/ComputeCache"))  # noqa: PTH111


def _cache_is_writable() -> bool:
    folder = _cache_folder().absolute()
    try:
        # The driver makes the folder itself. Trying beats asking: root may write anywhere, by the modes.
        with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())):
            return True
    except OSError:
        return False


def _cache_mb() -> float:
    total = 0
    # The driver's own folders are named by one hex digit; CUDA_CACHE_PATH may hold much else.
    with suppress(OSError):
        for path in _cache_folder().glob("[0-9a-f]/[0-9a-f]/*"):
            total += path.stat().st_size
    return round(total / 2**20, 1)
