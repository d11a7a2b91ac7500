"""Which rows a comparison has, and why some cannot run here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from toolkit.accuracy.ground_truth import Annotations
from toolkit.accuracy.matching import MAX_MAP_DROP, THRESHOLD
from toolkit.compare.given.ports import GivenEngine
from toolkit.compare.protocol import DEFAULT, Protocol
from toolkit.deployment.traffic import Traffic
from toolkit.images.finding import ImageSource
from toolkit.package.folder import Package
from toolkit.package.literals import BACKENDS, MODES, PRECISIONS, BackendName, Device, Mode, Precision
from toolkit.package.manifest import Engine, ProfileGoal
from toolkit.package.origins import located
from toolkit.package.precisions import DEFAULTS, cannot_run, unasked, widest_first
from toolkit.records.schema import Arrivals, Budgets, Row, RowKey, Tiles
from toolkit.runtime.choice import lacks


@dataclass(frozen=True)
class Request:
    """What to compare. Empty `backends`, `precisions` or `modes` mean all that make sense here."""

    batches: tuple[int, ...]
    device: Device
    backends: Sequence[BackendName] = ()
    precisions: Sequence[Precision] = ()
    images: ImageSource = None
    annotations: Annotations | None = None
    threshold: float = THRESHOLD
    max_map_drop: float = MAX_MAP_DROP
    protocol: Protocol = DEFAULT
    patience_s: float = 600
    budgets: Budgets = field(default_factory=Budgets)
    min_matched: float = 0
    traffic: Traffic | None = None
    demand: ProfileGoal | None = None
    pictures: int = 0
    command: str | None = None
    modes: Sequence[Mode] = ()
    arrivals: Arrivals | None = None
    clip: Path | None = None  # that `arrivals` describes
    dollars_per_hour: float | None = None  # of this machine
    settled: Sequence[Row] = ()  # rows that stand as they are, from a machine that was lost
    resume: bool = False
    engines: Sequence[GivenEngine] = ()
    tiles: Tiles | None = None

    def given(self, row: RowKey) -> GivenEngine | None:
        return next((each for each in self.engines if each.name == row.engine), None)


@dataclass(frozen=True)
class Scope:
    """How much of a row is measured."""

    batches: tuple[int, ...]
    variant: int | None = None  # the only one of several input sizes
    is_glance: bool = False
    is_partial: bool = False


def glance_scope(request: Request, size_mix: Sequence[int]) -> Scope:
    """The busiest input size, at the smallest and the largest batch size. Some loads need them all."""
    if request.traffic or request.arrivals or request.tiles:
        return Scope(request.batches, is_glance=True)
    batches = tuple(sorted({request.batches[0], request.batches[-1]}))
    variant = size_mix.index(max(size_mix)) if size_mix else None
    return Scope(batches, variant, is_glance=True, is_partial=bool(size_mix) or batches != request.batches)


def plan_rows(package: Package, request: Request) -> dict[RowKey, str | None]:
    """Each row, with the reason to skip it if there is one."""
    backends = request.backends or BACKENDS
    precisions = request.precisions or widest_first(package.manifest.precisions)
    rows = {}
    for backend, precision, mode in product(backends, precisions, request.modes or MODES):
        reason = lacks(backend, request.device) or cannot_run(backend, precision, request.device)
        if not reason and backend == "torch" and not package.manifest.has_torch:
            reason = "The package was made from an ONNX file, so there is no PyTorch model."
        if not reason and request.device == "cpu" and precision == "fp16" and not request.precisions:
            emulated = "CPUs mostly run FP16 in FP32, which shows neither its speed nor its accuracy."
            reason = emulated if "fp32" in precisions else None
        rows[RowKey(backend=backend, precision=precision, mode=mode, device=request.device)] = reason
    return rows | {each.key(request.device): lacks("trt", request.device) for each in request.engines}


def to_measure(planned: Mapping[RowKey, str | None], request: Request) -> list[RowKey]:
    """The rows that are neither skipped nor settled, with the likely winner and then the user's own first."""
    settled = {row.key for row in request.settled}
    rows = [key for key, why in planned.items() if why is None and key not in settled]
    own = sorted((key for key in rows if not key.engine), key=_odds)
    return [*own[:1], *(key for key in rows if key.engine), *own[1:]]


def likely_winner(package: Package, request: Request) -> Request:
    """With only the likeliest of whatever the request leaves open."""
    request = replace(request, modes=request.modes or ["tuned"])
    if not (rows := to_measure(plan_rows(package, request), request)):
        return request
    backends, precisions = request.backends or [rows[0].backend], request.precisions or [rows[0].precision]
    return replace(request, backends=backends, precisions=precisions)


def _odds(row: RowKey) -> tuple[bool, bool, int, bool]:
    on_gpu = row.device == "cuda"
    is_second_choice = row.backend == ("ort" if on_gpu else "torch")
    # INT8 comes after the one that it has to beat.
    order = [*unasked(DEFAULTS, row.device)[:1], *PRECISIONS[::-1]]
    return row.mode == "plain", row.backend != "trt", order.index(row.precision), is_second_choice


def what_runs(package: Package, row: RowKey, engines: Sequence[Engine], from_source: bool) -> str:
    """A row's way of calling its backend, in words."""
    manifest, graphs = package.manifest, " with CUDA graphs" if row.device == "cuda" else ", warmed"
    if row.engine:
        return "Polygraphy, fed and decoded in PyTorch"
    if row.backend == "trt":
        if row.mode == "plain":
            return "Polygraphy on one profile"
        return f"{engines[0].library} {engines[0].version}{graphs}"
    if row.backend == "ort":
        return (
            "session.run"
            if row.mode == "plain"
            else f"{'IOBinding' if row.device == 'cuda' else 'the same'}{graphs}"
        )
    if row.mode == "tuned":
        return f"the package's frozen program{graphs}"
    if not from_source:
        return "the package's frozen program (the source model is gone or changed)"
    return "the TorchScript file" if Path(located(manifest).model).is_file() else "the eager model"
