"""Filling in what a caller of `toolkit.load` left open."""

import importlib.util
import logging
from dataclasses import dataclass
from typing import Any, get_args

from toolkit.errors import BadInput
from toolkit.package.batches import DEFAULT_BATCHES, MAX_BATCH
from toolkit.package.folder import REPORT, REPORT_FORMAT, Package
from toolkit.package.formats import read_own_json
from toolkit.package.literals import BackendName, Device, Precision
from toolkit.runtime.backends import trt_library
from toolkit.runtime.detector import whole_number
from toolkit.runtime.gpu.cuda import probe, require_gpu

log = logging.getLogger(__name__)

PACKAGES = {"torch": "torch", "ort": "onnxruntime"}


@dataclass(frozen=True)
class Choice:
    backend: BackendName
    precision: Precision
    device: Device
    max_batch: int


def is_installed(backend: BackendName) -> bool:
    if backend == "trt":
        return bool(trt_library.installed())
    return importlib.util.find_spec(PACKAGES[backend]) is not None


def resolve_device(device: str) -> Device:
    if device == "cuda":
        require_gpu("Device cuda")
    return "cuda" if device != "cpu" and probe()[0] else "cpu"


def choose(package: Package, backend: Any, precision: Any, device: str, max_batch: int | None) -> Choice:
    _one_of("backend", backend, (None, *get_args(BackendName)))
    _one_of("precision", precision, (None, *get_args(Precision)))
    _one_of("device", device, ("auto", *get_args(Device)))
    if max_batch is not None:
        whole_number("max_batch", max_batch, MAX_BATCH)
    if backend == "trt" and device == "cpu":
        raise BadInput("TensorRT does not run on the CPU. Use device='cuda', or backend='ort'.")
    where = "cuda" if backend == "trt" else resolve_device(device)
    if where == "cpu" and device == "auto":
        log.warning("Running on the CPU: %s. Pass device='cpu' to say that this is meant.", probe()[1])

    manifest = package.manifest
    refuse_unbatched(package)
    engines = {engine.precision: engine for engine in manifest.engines if engine.mode == "tuned"}
    verdict = _verdict(package, where) if backend is None or precision is None else {}
    judged = None  # the report's cold start and memory are those of this many sizes
    for row in verdict.get("ranking", ()):
        if backend in (None, row["backend"]) and precision in (None, row["precision"]):
            if backend or is_installed(row["backend"]):
                if backend is None and not verdict.get("recommended"):
                    log.warning(
                        "No tuned row in the report is inside its budgets; running the nearest correct one."
                    )
                backend, precision = row["backend"], row["precision"]
                judged = verdict.get("max_batch")
                break
            log.warning("The report ranks %s higher, but it is not installed here.", row["backend"])
    if backend is None:
        has_engine = precision in engines if precision else bool(engines)
        backend = "trt" if where == "cuda" and has_engine and is_installed("trt") else "ort"
    if precision is None:
        present = engines if backend == "trt" and engines else manifest.graphs
        order = ("fp16", "fp32") if where == "cuda" else ("fp32", "fp16")
        precision = next(each for each in order if each in present)
        if backend == "torch" and (where == "cpu" or manifest.outgrows_fp16):
            precision = "fp32"
    if max_batch is None:
        engine = engines.get(precision) if backend == "trt" else None
        largest = engine.batches[-1] if engine else judged or DEFAULT_BATCHES[-1]
        max_batch = min(largest, judged or largest)
    return Choice(backend, precision, where, int(max_batch))


def refuse_unbatched(package: Package) -> None:
    for output in package.manifest.outputs:
        if None in output.shape:
            raise BadInput(
                f"The output {output.name!r} of {package.folder} has no fixed shape for each image, so wtk "
                "cannot run it. Export the model without its own post-processing."
            )


def _one_of(name: str, value: Any, allowed: tuple) -> None:
    if value not in allowed:
        raise BadInput(f"{name} is {value!r}. Use one of {', '.join(repr(a) for a in allowed if a)}.")


def _verdict(package: Package, device: Device) -> dict[str, Any]:
    """The report's, if it is about these graphs on this kind of device."""
    report = read_own_json(package.folder / REPORT)
    if report and report.get("format", REPORT_FORMAT) != REPORT_FORMAT:
        path, found = package.folder / REPORT, report.get("format")
        log.warning(
            "Ignoring %s, which has format %s; this wtk reads %d. Upgrade wtk.", path, found, REPORT_FORMAT
        )
        return {}
    if not report:
        return {}
    # A fleet's report has a verdict for each kind of machine.
    views = ({**report, **machine} for machine in report.get("machines", ()) if machine["environment"])
    report = next((view for view in views if not report_mismatch(view, package, device)), report)
    if not report.get("verdict", {}).get("ranking"):
        return {}
    if cause := report_mismatch(report, package, device):
        log.warning("Ignoring the verdict in %s, which was measured on %s.", package.folder / REPORT, cause)
        return {}
    return report["verdict"]


def report_mismatch(report: dict, package: Package, device: Device) -> str | None:
    gpu = probe()[0] if device == "cuda" else None
    measured_on = report["environment"]["gpu"] if report["settings"]["device"] == "cuda" else None
    if report["model"]["onnx_sha256"] != package.manifest.onnx_sha256:
        return "an earlier export"
    return "another device" if (measured_on and measured_on["name"]) != (gpu and gpu.name) else None


def lacks(backend: BackendName, device: Device) -> str | None:
    """What this machine lacks for a backend."""
    if backend == "trt" and device == "cpu":
        return f"TensorRT runs only on an NVIDIA GPU, and {probe()[1] or '--device cpu was given'}."
    if is_installed(backend):
        return None
    return trt_library.NOT_INSTALLED if backend == "trt" else f"{PACKAGES[backend]} is not installed."
