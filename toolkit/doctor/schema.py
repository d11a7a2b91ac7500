"""The records in doctor.json."""

from typing import Literal

from toolkit.package.literals import BackendName, Device
from toolkit.package.manifest import Cold
from toolkit.records.schema import Study
from toolkit.system.record import Record


class FirstInference(Record):
    """A tiny network's first inference, in a process of its own."""

    backend: BackendName
    device: Device
    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    library: str | None = None
    version: str | None = None
    cuda: str | None = None  # what the library was built for; None: for the CPU alone, or not known
    architectures: tuple[str, ...] = ()  # as sm_90 for kernels, compute_90 for what the driver must compile
    build_s: float | None = None
    cold: Cold | None = None
    warm_ms: float | None = None
    compiled_mb: float = 0  # how much the driver's cache grew
    fp16_speedup: float | None = None  # of a large matrix product, over FP32


class Cache(Record):
    """Where the driver keeps the kernels that it has compiled."""

    path: str
    writable: bool
    used_mb: float


class Checkup(Study):
    kind: Literal["doctor"] = "doctor"
    no_gpu: str | None = None  # why CUDA has none
    old_gpu: str | None = None
    old_driver: str | None = None
    gpus: tuple[str, ...] = ()  # all that the driver knows
    variables: dict[str, str] = {}
    cache: Cache
    has_copier: bool = True  # whether installing wtk compiled copier.c
    trials: tuple[FirstInference, ...] = ()
