"""The worker that parses an ONNX file and builds its plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.engine.transposes import guard_transposes
from toolkit.errors import CheckFailed
from toolkit.package.literals import Library
from toolkit.package.manifest import Profile, TensorSpec
from toolkit.runtime.backends.trt_library import TensorRT, import_library
from toolkit.system.progress import Progress

_REMEDY = "Change the model so that it avoids this, or deploy with ONNX Runtime."


@dataclass(frozen=True)
class BuildJob:
    library: Library
    onnx: Path
    input: TensorSpec
    profiles: tuple[Profile, ...]
    on_gpu: bool
    earlier_cache: Path | None
    plan: Path  # where the engine goes
    cache: Path  # where the timing cache goes


def compile_plan(job: BuildJob, progress: Progress) -> None:
    library = import_library(job.library)
    polygraphy, source = library.polygraphy(), job.input
    # Only now: Polygraphy settles which TensorRT it drives when it is first imported.
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    progress("parsing")
    # Polygraphy's exceptions say only that a step failed; the reasons go to its logger.
    G_LOGGER.error = lambda message, *_, **__: library.errors.append(_describe(message))
    try:
        builder, network, parser = polygraphy.network_from_onnx_path(str(job.onnx), strongly_typed=True)
    except PolygraphyException as error:
        named = [line for line in library.errors if line.startswith("node ")]
        library.errors[:] = named or library.errors
        raise CheckFailed(
            f"{library.name} cannot parse {job.onnx}: {library.explain()}. {_REMEDY}"
        ) from error

    _indices = guard_transposes(library.module, network) if library.compiles_at_load else None
    profiles = [
        polygraphy.Profile().add(source.name, *((size, *source.shape) for size in (p.min, p.opt, p.max)))
        for p in job.profiles
    ]
    monitor = _monitor(library, progress)
    config = library.builder_config(profiles, job.on_gpu, job.earlier_cache, monitor)
    timing_cache = None if library.compiles_at_load else str(job.cache)
    progress("building", 0)
    try:
        plan = polygraphy.engine_bytes_from_network((builder, network, parser), config, timing_cache)
    except PolygraphyException as error:
        raise CheckFailed(
            f"{library.name} cannot build {job.onnx}: {library.explain()}. {_REMEDY}"
        ) from error
    job.plan.write_bytes(plan)


def _describe(error: Any) -> str:
    if not hasattr(error, "node_operator"):
        return str(error)
    return f"node {error.node_name() or error.node()!r} (operator {error.node_operator()}): {error.desc()}"


def _monitor(library: TensorRT, progress: Progress) -> object:
    class Monitor(library.module.IProgressMonitor):  # type: ignore[name-defined]
        """Nested phases, each a share of one step of its parent."""

        def __init__(self) -> None:
            super().__init__()
            self.phases: dict[str, list[int]] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                self.phases[name][0] = step + 1
            fraction = 0.0
            for done, steps in reversed(list(self.phases.values())):
                fraction = min((done + fraction) / steps, 1)
            progress("building", fraction)
            return True

    return Monitor()
