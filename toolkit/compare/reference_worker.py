"""The worker that produces the results which every row is matched against."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.compare.baselines import open_plain
from toolkit.compare.worker import CompareJob, detect_all
from toolkit.errors import WtkError
from toolkit.measure import inputs
from toolkit.package.folder import Package
from toolkit.runtime.loading import as_detector
from toolkit.system.progress import Progress, silent


@dataclass(frozen=True)
class Reference:
    name: str  # what ran, in words
    from_source: bool  # the user's own model can still be run
    results: Path | None


def produce_reference(job: CompareJob, progress: Progress) -> Reference:
    package, choice = job.open(), replace(job.choice, max_batch=1)
    progress("loading")
    from_source = False
    if package.manifest.torch and importlib.util.find_spec("torch"):
        import torch

        # cuDNN rounds FP32 to TF32 by default.
        torch.backends.cudnn.allow_tf32 = False
        from_source = _source_is_unchanged(package)
        device = choice.device if torch.cuda.is_available() else "cpu"
        choice, name = replace(choice, backend="torch", precision="fp32", device=device), "PyTorch FP32"
    else:
        precision = max(package.manifest.graphs)
        choice = replace(choice, backend="ort", precision=precision, device="cpu")
        name = f"ONNX Runtime {precision.upper()} on the CPU"
    detector = as_detector(open_plain(package, choice, silent, from_source), package, choice)
    inputs.write_results(
        job.results, detect_all(detector, inputs.items(package.manifest, job.images), [1], progress)
    )
    return Reference(name, from_source, job.results)


def _source_is_unchanged(package: Package) -> bool:
    from toolkit.export.freshness import is_exported_model
    from toolkit.sources.loading import load_source

    try:
        return is_exported_model(load_source(package.manifest.recipe), package)
    except WtkError:
        return False
