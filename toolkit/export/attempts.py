"""Try each exporter in turn, until one gives a graph that passes the batch check."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from toolkit.errors import CheckFailed, summarise
from toolkit.export import batch_check, capture
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.passes import graphs
from toolkit.export.passes.channel_padding import pad_channels
from toolkit.export.passes.fold import fold
from toolkit.export.passes.pool_padding import concatenate_pool_padding
from toolkit.export.passes.sessions import session_of
from toolkit.package.batches import MAX_BATCH
from toolkit.package.literals import split_head
from toolkit.runtime.backends.torch import TorchModuleBackend, packaged_forward
from toolkit.sources.onnx_file import OnnxNetwork
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)


class _NoGraph(CheckFailed):
    """The exporter itself failed, which says nothing about the batch axis."""


class _Inexact(CheckFailed):
    """The batch axis holds, but the graph's results are not PyTorch's."""


@dataclass(frozen=True)
class Captured:
    model: ir.Model
    program: Path | None
    outputs: list[np.ndarray]  # for all the check images
    is_inexact: bool  # its values are beyond the tolerance, yet its detections match
    fixed_batch: int | None


def proven_graph(alone: SourceOutputs, staging: Path, progress: Progress) -> Captured:
    """The first exporter's result that passes the batch check."""
    faults, scratch, got_a_graph = [], staging / "scratch", False
    inexact: _Inexact | None = None
    for exporter in capture.exporters(alone.assembly.pipeline):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        with capture.quietly() as caught:
            try:
                captured = _attempt(exporter, alone, scratch, progress)
                break
            except _Inexact as error:
                inexact = error
            except CheckFailed as error:
                faults.append("; ".join([f"By {exporter.name}, {error}", *capture.suspects(caught)]))
                got_a_graph |= not isinstance(error, _NoGraph)
                log.debug("%s failed", exporter.name, exc_info=True)
    else:
        raise _failure(alone, faults, inexact, got_a_graph)
    if captured.fixed_batch:
        log.warning(
            "The file's batch size cannot be made dynamic, so the package takes only batch %d. %s. For other "
            "batch sizes, export the file with a dynamic batch axis, or give wtk the PyTorch model.",
            captured.fixed_batch,
            ". ".join(faults) or "The results would differ",
        )
    return captured


def _failure(
    alone: SourceOutputs, faults: list[str], inexact: _Inexact | None, got_a_graph: bool
) -> CheckFailed:
    if inexact:
        cause = "The exporter likely changed an operation; --verbose shows its output."
        if batch_check.amplifies(alone):
            cause = (
                "The model amplifies rounding errors, as untrained ones often do: in PyTorch, "
                "a change in the "
            )
            cause += "last bits of its input moves its outputs as much. Check its weights, --mean and --std."
        return CheckFailed(f"The batch axis is dynamic, but {inexact}. {cause}")
    if got_a_graph:
        remedy = (
            "Work on the whole batch at once: no Python loop over images, and x.shape[0] or -1 for its size."
        )
        if alone.assembly.pipeline.contains(OnnxNetwork):
            remedy = "Export the ONNX file again with a dynamic batch axis, or give wtk the PyTorch model."
        return CheckFailed(f"The model does not export with a dynamic batch. {'. '.join(faults)}. {remedy}")
    remedy = "Replace the operation that is named; --verbose shows where it is."
    if alone.assembly.pipeline.contains(torch.jit.ScriptModule):
        remedy = "A TorchScript file has lost what exporters need; try the Python model, as file.py:factory."
    return CheckFailed(f"The model does not export to ONNX. {'. '.join(faults)}. {remedy}")


def _attempt(exporter: capture.Exporter, alone: SourceOutputs, scratch: Path, progress: Progress) -> Captured:
    assembly, path = alone.assembly, scratch / "captured.onnx"
    taps = [f"dense_{index}" for index in range(len(alone.dense))] if assembly.reading.head != "raw" else []
    progress(f"exporting by {exporter.name}")
    try:
        example = torch.from_numpy(alone.inputs[: batch_check.TRACED])
        program = exporter.write(assembly.pipeline, example, assembly.output_names + taps, path)
        model = ir.load(path)
    except Exception as error:
        raise _NoGraph(f"exporting fails ({summarise(error.__cause__ or error)})") from error
    if not model.graph.inputs:
        raise CheckFailed("the outputs do not depend on the input, not even on its size")

    progress("folding constants")
    batch = exporter.fixed_batch or "batch"
    for value in model.graph.outputs:
        value.shape = None
    model.graph.inputs[0].shape = ir.Shape([batch, *alone.inputs.shape[1:]])
    try:
        fold(model, alone.inputs, scratch, bool(assembly.quantization), exporter.fixed_batch)
        concatenate_pool_padding(model)
        if split_head(assembly.reading.head)[1]:  # a change to a box model's graph would outdate its engines
            pad_channels(model)
        graphs.save(model, scratch / "folded.onnx")
        session = session_of(scratch / "folded.onnx")
    except Exception as error:
        raise CheckFailed(f"the graph fails at batch 1, 2 or 3 ({summarise(error)})") from error

    progress(f"proving batch sizes {', '.join(map(str, batch_check.SIZES))}")
    latest: list[np.ndarray] = []

    def run_graph(batch: np.ndarray) -> list[np.ndarray]:
        latest[:] = session.run(None, {capture.INPUT: batch})
        return list(latest)

    fault = batch_check.find_fault(run_graph, alone)
    if fault and not batch_check.is_batch_safe(run_graph, alone):
        raise CheckFailed(f"the graph {fault}")
    # The last trial holds every image, and need not run again.
    outputs = (
        run_graph(alone.inputs) if fault else [array[np.argsort(batch_check.TRIALS[-1])] for array in latest]
    )
    is_inexact = bool(fault)
    if is_inexact and (
        (agreement := alone.agreement(outputs)).matched is None
        or agreement.contradicts(assembly.precision, assembly.reading.head)
    ):
        found = f"with {agreement}" if agreement.total else "and no box was found to compare"
        raise _Inexact(f"the graph's outputs differ from PyTorch's even at batch 1, {found}")
    if program:
        _prove_program(program, alone)
    for _ in taps:
        model.graph.outputs.pop()
    if not exporter.fixed_batch and (fault := _shape_fault(model)):
        raise CheckFailed(f"the graph {fault}")
    for value, spec in zip(model.graph.outputs, alone.specs, strict=True):
        value.shape = ir.Shape([batch, *spec.shape])
    graphs.tidy(model)
    if taps:  # an output that is also a tap, as prototypes are, may have been given the tap's name
        for value, name in zip(model.graph.outputs, assembly.output_names, strict=True):
            value.name = name
    graphs.infer_types(model)
    return Captured(model, program, outputs, is_inexact, exporter.fixed_batch)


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


def _prove_program(program: Path, alone: SourceOutputs) -> None:
    try:
        saved = TorchModuleBackend(packaged_forward(program, "cpu", "fp32"), "cpu")
    except Exception as error:
        raise CheckFailed(f"the saved PyTorch program does not load ({summarise(error)})") from error
    fault = batch_check.find_fault(saved.run, alone, batch_check.TRIALS[:2])
    if fault and not batch_check.is_batch_safe(saved.run, alone):
        raise CheckFailed(f"the saved PyTorch program {fault}")
