"""The part of report.json that `toolkit.load` follows. Reading only this keeps a start short."""

import logging

from pydantic import PositiveInt

from toolkit.errors import BadInput
from toolkit.package.folder import REPORT, Package
from toolkit.package.formats import parse_own_json, read_own_json
from toolkit.package.literals import BackendName, Device, Precision
from toolkit.system.record import Record

log = logging.getLogger(__name__)


class Ranked(Record):
    backend: BackendName
    precision: Precision


class StoredVerdict(Record):
    ranking: tuple[Ranked, ...] = ()
    recommended: Ranked | None = None
    max_batch: PositiveInt | None = None


class _Gpu(Record):
    name: str


class _Environment(Record):
    gpu: _Gpu | None


class _Machine(Record):
    environment: _Environment | None
    verdict: StoredVerdict


class _Model(Record):
    onnx_sha256: dict[Precision, str]


class _Settings(Record):
    device: Device


class _Report(_Machine):
    model: _Model
    settings: _Settings
    machines: tuple[_Machine, ...] = ()


def stored_verdict(package: Package, gpu_name: str | None) -> StoredVerdict:
    """The verdict for these graphs on this GPU model, or on the CPU. Empty if the report has none."""
    path, remedy = package.folder / REPORT, "Run wtk compare again."
    try:
        if (content := read_own_json(path)) is None:
            if path.exists():
                raise BadInput(f"{path} is damaged, or wtk did not write it. {remedy}")
            return StoredVerdict()
        report = parse_own_json(path, content, "report", _Report, remedy)
    except BadInput as error:
        log.warning("Choosing the backend and the precision without the report. %s", error)
        return StoredVerdict()
    is_current = report.model.onnx_sha256 == package.manifest.onnx_sha256
    for machine in (*report.machines, report):
        if is_current and machine.environment:
            gpu = machine.environment.gpu if report.settings.device == "cuda" else None
            if (gpu and gpu.name) == gpu_name:
                return machine.verdict
    if report.verdict.ranking:
        cause = "another device" if is_current else "an earlier export"
        log.warning("Ignoring the verdict in %s, which was measured on %s.", path, cause)
    return StoredVerdict()
