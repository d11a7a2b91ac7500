"""Try each exporter in turn, until one gives a graph that passes the batch check."""

import logging
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from toolkit.errors import CheckFailed, summarise
from toolkit.export import batch_check, capture
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.passes import graphs
from toolkit.export.passes.fold import fold
from toolkit.export.passes.pool_padding import concatenate_pool_padding
from toolkit.package.batches import MAX_BATCH
from toolkit.runtime.backends.ort_session import cpu_session
from toolkit.runtime.backends.torch import TorchModuleBackend, packaged_forward
from toolkit.sources.onnx_file import OnnxNetwork
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)


class _NoGraph(CheckFailed):
    """The exporter itself failed, which says nothing about the batch axis."""


def proven_graph(
    evidence: SourceOutputs, staging: Path, progress: Progress
) -> tuple[ir.Model, Path | None, list[np.ndarray]]:
    """The first exporter's result that passes the batch check, with its outputs for all the inputs."""
    faults, scratch, got_a_graph = [], staging / "scratch", False
    for exporter in capture.exporters(evidence.assembly.pipeline):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        with capture.quietly() as caught:
            try:
                return _attempt(exporter, evidence, scratch, progress)
            except CheckFailed as error:
                faults.append("; ".join([f"By {exporter.name}, {error}", *capture.suspects(caught)]))
                got_a_graph |= not isinstance(error, _NoGraph)
                log.debug("%s failed", exporter.name, exc_info=True)
    if got_a_graph:
        remedy = (
            "Work on the whole batch at once: no Python loop over images, and x.shape[0] or -1 for its size."
        )
        if evidence.assembly.pipeline.contains(OnnxNetwork):
            remedy = "Export the ONNX file again with a dynamic batch axis, or give wtk the PyTorch model."
        raise CheckFailed(f"The model does not export with a dynamic batch. {'. '.join(faults)}. {remedy}")
    remedy = "Replace the operation that is named; --verbose shows where it is."
    if evidence.assembly.pipeline.contains(torch.jit.ScriptModule):
        remedy = "A TorchScript file has lost what exporters need; try the Python model, as file.py:factory."
    raise CheckFailed(f"The model does not export to ONNX. {'. '.join(faults)}. {remedy}")


def _attempt(
    exporter: capture.Exporter, evidence: SourceOutputs, scratch: Path, progress: Progress
) -> tuple[ir.Model, Path | None, list[np.ndarray]]:
    assembly, path = evidence.assembly, scratch / "captured.onnx"
    taps = [f"dense_{index}" for index in range(len(evidence.dense))] if assembly.head != "raw" else []
    progress(f"exporting by {exporter.name}")
    try:
        example = torch.from_numpy(evidence.inputs[: batch_check.TRACED])
        program = exporter.write(assembly.pipeline, example, assembly.output_names + taps, path)
        model = ir.load(path)
    except Exception as error:
        raise _NoGraph(f"exporting fails ({summarise(error.__cause__ or error)})") from error
    if not model.graph.inputs:
        raise CheckFailed("the outputs do not depend on the input, not even on its size")

    progress("folding constants")
    for value in model.graph.outputs:
        value.shape = None
    model.graph.inputs[0].shape = ir.Shape(["batch", *evidence.inputs.shape[1:]])
    try:
        fold(model, evidence.inputs, scratch)
        concatenate_pool_padding(model)
        graphs.save(model, scratch / "folded.onnx")
        session = cpu_session(scratch / "folded.onnx")
    except Exception as error:
        raise CheckFailed(f"the graph fails at batch 1, 2 or 3 ({summarise(error)})") from error

    progress(f"proving batch sizes {', '.join(map(str, batch_check.SIZES))}")
    seen: list[np.ndarray] = []

    def run_graph(batch: np.ndarray) -> list[np.ndarray]:
        seen[:] = session.run(None, {capture.INPUT: batch})
        return seen

    if fault := batch_check.find_fault(run_graph, evidence):
        raise CheckFailed(f"the graph {fault}")
    if program:
        _prove_program(program, evidence)

    for _ in taps:
        model.graph.outputs.pop()
    if fault := _shape_fault(model):
        raise CheckFailed(f"the graph {fault}")
    for value, spec in zip(model.graph.outputs, evidence.specs, strict=True):
        value.shape = ir.Shape(["batch", *spec.shape])
    graphs.tidy(model)
    graphs.infer_types(model)
    order = np.argsort(batch_check.TRIALS[-1])
    return model, program, [array[order] for array in seen]


def _shape_fault(model: ir.Model) -> str | None:
    """A loop over chunks of the batch passes every trial that fits in one chunk. Its shapes give it away."""
    (source,) = model.graph.inputs
    assert source.shape
    dynamic, source.shape = source.shape, ir.Shape([MAX_BATCH, *source.shape[1:]])
    for value in model.graph.outputs:
        value.shape = None
    graphs.infer_types(model, follow_data=True)
    source.shape = dynamic
    sizes = [value.shape[0] for value in model.graph.outputs if value.shape]
    short = next((size for size in sizes if isinstance(size, int) and size != MAX_BATCH), None)
    return None if short is None else f"would give {short} results for a batch of {MAX_BATCH}"


def _prove_program(program: Path, evidence: SourceOutputs) -> None:
    try:
        saved = TorchModuleBackend(packaged_forward(program, "cpu", "fp32"), "cpu")
    except Exception as error:
        raise CheckFailed(f"the saved PyTorch program does not load ({summarise(error)})") from error
    if fault := batch_check.find_fault(saved.run, evidence, batch_check.TRIALS[:2]):
        raise CheckFailed(f"the saved PyTorch program {fault}")
