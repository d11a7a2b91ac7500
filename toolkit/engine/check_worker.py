"""The worker that gives a new engine its first start: fill the kernel cache, and check the results."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.accuracy.matching import Agreement
from toolkit.accuracy.reference import load_reference
from toolkit.errors import CheckFailed
from toolkit.measure.stopwatch import Stopwatch
from toolkit.package.folder import Package, describe
from toolkit.package.manifest import Engine
from toolkit.package.precisions import wider_than
from toolkit.runtime.backends.trt import TrtBackend
from toolkit.runtime.backends.trt_library import import_library
from toolkit.runtime.choice import Choice
from toolkit.runtime.loading import open_backend, warm_detector
from toolkit.system.progress import Progress


@dataclass(frozen=True)
class CheckJob:
    package: Package  # holds the new engine and its input size alone
    reference: Path
    cache: Path  # where the kernel cache goes
    compiled: tuple[Path, ...] = ()  # parts of that, from other processes


def check_engine(job: CheckJob, progress: Progress) -> Engine:
    """Returns the engine's record, with the results of the check."""
    watch, package = Stopwatch(), job.package
    (variant,) = package.manifest.variants
    (engine,) = variant.engines
    inputs, yardstick = load_reference(job.reference, package.manifest, variant, engine.precision)
    watch.mark("reading inputs")

    choice = Choice("trt", engine.precision, "cuda", engine.batches[-1])
    backends = open_backend(package, choice, watch.mark, use_cache=False)
    runner = backends.at(0)
    assert isinstance(runner, TrtBackend)
    for part in job.compiled:
        runner.add_kernels(part.read_bytes())
    watch.mark("load")
    with warm_detector(backends, package, choice, progress, engine.batches, has_twins=False) as detector:
        watch.mark("prepare")
        detector([inputs[0]] * engine.batches[0])
        watch.mark("first_result")
        total, count = Agreement(), len(inputs)
        for size in engine.batches:
            progress(f"checking batch {size}")
            # Whole batches and whole rounds of the images, so that every slot is compared.
            picks = np.arange(math.lcm(count, size)) % count
            results = [
                found
                for batch in picks.reshape(-1, size)
                for found in detector(inputs[batch], yardstick.weakest)
            ]
            for start in range(0, len(results), count):
                agreement = yardstick.agreement(results[start : start + count])
                total += agreement
                if agreement.contradicts(engine.precision, package.manifest.head):
                    raise CheckFailed(
                        f"The {engine.precision} engine disagrees with the reference at batch {size} "
                        f"({agreement}), so it was not kept. {_remedy(engine)}, or deploy with ONNX Runtime."
                    )
        if kernels := runner.kernels():
            job.cache.write_bytes(kernels)
    matched = None if package.manifest.is_saturated else total.matched
    found = {"matched": matched, "first_start": watch.cold(), "checked": True}
    return engine.model_copy(update={**found, "cache": describe(job.cache) if job.cache.exists() else None})


def _remedy(engine: Engine) -> str:
    known = import_library(engine.library).known_fault(engine.gpu) if engine.gpu else None
    wider = wider_than(engine.precision)
    return known or (f"Build with --precision {wider[0]}" if wider else "Try another TensorRT")
