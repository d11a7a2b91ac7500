"""Making one engine in a scratch folder: its plan, and then its first start."""

import functools
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.engine.build_worker import BuildJob, compile_plan
from toolkit.engine.check_worker import CheckJob, check_engine
from toolkit.engine.kernel_worker import Compiled, compile_in_parts
from toolkit.engine.profiles import describe_plan, plan_profiles
from toolkit.errors import Unavailable
from toolkit.package.folder import Package, describe, file_name
from toolkit.package.literals import Mode, Precision
from toolkit.package.manifest import (
    Artifact,
    Compilation,
    Engine,
    Gpu,
    Profile,
    ProfileGoal,
    TimingCache,
    Variant,
)
from toolkit.runtime.backends import trt_library
from toolkit.runtime.engines import BUILDER
from toolkit.runtime.gpu.cuda import probe, require_gpu, unsupported
from toolkit.system.progress import Progress, silent
from toolkit.system.subprocesses import run_worker
from toolkit.system.tasks import WorkerGroup

log = logging.getLogger(__name__)

TIMINGS = "model.timing"


@dataclass(frozen=True)
class BuildOrder:
    """One input size's engine. What `demand` leaves open stays as it was planned."""

    precision: Precision
    batches: tuple[int, ...]
    mode: Mode = "tuned"
    demand: ProfileGoal | None = None
    variant: int = 0
    # How many may compile its kernels, while other work goes on. With None, its first start is timed alone.
    processes: int | None = None


class Making:
    """An order, with the library and the GPU that will fill it."""

    def __init__(self, package: Package, order: BuildOrder) -> None:
        self.package, self.order = package, order
        self.gpu: Gpu | None = require_gpu("Building an engine") if unsupported() else probe()[0]
        self.variant: Variant = package.manifest.variants[order.variant]
        self.earlier = self.variant.engine(order.precision, order.mode)
        preferred = self.earlier.library if self.earlier else None
        self.library = trt_library.import_library(trt_library.choose(preferred, bool(self.gpu)))
        self.demand = _inherit(order.demand or ProfileGoal(), self.earlier, order.batches)
        name = "model" if order.mode == "tuned" else "baseline"
        stem = file_name(name, order.precision, package.manifest.sizes, order.variant)
        self.plan_name, self.kernels_name = f"{stem}.engine", f"{stem}.kernels"

    @property
    def profiles(self) -> tuple[Profile, ...]:
        return plan_profiles(self.order.batches, self.order.mode, self.demand, self.library.most_profiles)

    @property
    def is_checked(self) -> bool:
        """Whether the engine gets a first start."""
        return bool(self.gpu and self.order.mode == "tuned" and self.variant.reference)

    def _make_plan(self, folder: Path, progress: Progress, patience_s: float | None) -> Engine:
        """`tensorrt` also leaves its timings in `folder`, for `timing_cache`."""
        job, started = self._build_job(folder), time.monotonic()
        log.info("Building %s with %s.", self.plan_name, describe_plan(self.profiles))
        run_worker(compile_plan, job, progress, patience_s)
        return self._record(describe(job.plan), round(time.monotonic() - started, 2))

    def make(self, folder: Path, progress: Progress, patience_s: float | None) -> Engine:
        """The plan and its first start. With processes to spare, kernels compile while the plan is built."""
        processes = (self.order.processes or 1) - 1
        if not (processes and self.is_checked and self.library.compiles_at_load):
            engine = self._make_plan(folder, progress, patience_s)
            return self.first_start(folder, engine, progress, patience_s) if self.is_checked else engine
        to_come = self._alone(folder, self._record(Artifact(file=self.plan_name, sha256="", bytes=0), 0))
        compile_all = functools.partial(
            compile_in_parts, to_come, self._build_job(folder), processes, patience_s
        )
        with WorkerGroup(progress) as tasks:
            compiling = tasks.start(compile_all)
            engine = self._make_plan(folder, silent, patience_s)
            compiled = compiling.result()
        return self.first_start(folder, engine, progress, patience_s, compiled)

    def _build_job(self, folder: Path) -> BuildJob:
        library, quantization = self.library, self.variant.graphs[self.order.precision].quantization
        if quantization and quantization.convolutions and not library.builds_int8_convolutions:
            raise Unavailable(
                f"TensorRT-RTX {library.version} builds no INT8 convolutions. Install tensorrt, "
                "or deploy FP16. TensorRT-RTX 1.7 builds them too, but does not run on Hopper GPUs."
            )
        return BuildJob(
            library=library.name,
            onnx=self.package.onnx(self.variant, self.order.precision),
            input=self.variant.input,
            profiles=self.profiles,
            on_gpu=bool(self.gpu),
            earlier_cache=self._earlier_timings(),
            plan=folder / self.plan_name,
            cache=folder / TIMINGS,
        )

    def _record(self, plan: Artifact, build_s: float) -> Engine:
        return Engine(
            plan=plan,
            precision=self.order.precision,
            mode=self.order.mode,
            library=self.library.name,
            version=self.library.version,
            gpu=self.gpu,
            profiles=self.profiles,
            batches=self.order.batches,
            onnx_sha256=self.variant.graphs[self.order.precision].sha256,
            build_s=build_s,
            builder=BUILDER,
            demand=self.demand,
        )

    def timing_cache(self, folder: Path) -> TimingCache | None:
        """The one that `make` left in `folder`."""
        if not (self.gpu and (folder / TIMINGS).exists()):
            return None
        return TimingCache(
            content=describe(folder / TIMINGS), version=self.library.version, gpu=self.gpu.name
        )

    def _earlier_timings(self) -> Path | None:
        """Timings outlive a change of weights, precision or profiles, but not of library or GPU."""
        cache = self.package.manifest.timing_cache
        if not (cache and self.gpu and (cache.version, cache.gpu) == (self.library.version, self.gpu.name)):
            return None
        return None if self.package.damage(cache.content) else self.package.folder / cache.content.file

    def _alone(self, folder: Path, engine: Engine) -> Package:
        """A package of only this engine, whose files are in `folder`."""
        return Package(folder, self.package.manifest).only(self.variant.with_engines([engine]))

    def first_start(
        self,
        folder: Path,
        engine: Engine,
        progress: Progress,
        patience_s: float | None,
        compiled: Compiled | None = None,
    ) -> Engine:
        """Check the engine in `folder`, and fill its kernel cache."""
        assert self.variant.reference
        package = self._alone(folder, engine.model_copy(update={"gpu": self.gpu}))
        check = CheckJob(package, self.package.exported(self.variant.reference), folder / self.kernels_name)
        if self.order.processes is None:
            empty_cache = {"CUDA_CACHE_PATH": str((folder / "driver-cache").resolve())}
            engine = run_worker(check_engine, check, progress, patience_s, empty_cache)
            return engine.model_copy(update={"compilation": None})
        check = replace(check, compiled=compiled.caches if compiled else ())
        engine = run_worker(check_engine, check, progress, patience_s)
        # Other work went on beside this start, so only the compiling in it is kept.
        compilation = compiled.compilation if compiled else None
        if not compiled and self.library.compiles_at_load and engine.first_start:
            compilation = Compilation(seconds=round(engine.first_start.prepare_s, 2), processes=1)
        return engine.model_copy(update={"first_start": None, "compilation": compilation})


def _inherit(demand: ProfileGoal, earlier: Engine | None, batches: tuple[int, ...]) -> ProfileGoal:
    """The traffic and the limit on profiles are kept across builds, unless a size is dropped."""
    if earlier is None or not set(earlier.batches) <= set(batches):
        return demand
    return ProfileGoal(
        traffic=demand.traffic or earlier.demand.traffic,
        max_profiles=demand.max_profiles or earlier.demand.max_profiles,
    )
