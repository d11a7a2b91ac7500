"""The ways of turning a pipeline into ONNX and a PyTorch program that needs no source code."""

import ast
import contextlib
import functools
import io
import logging
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir
import torch
from torch import Tensor

from toolkit.export.module import Pipeline
from toolkit.export.passes import graphs
from toolkit.export.passes.splice import splice
from toolkit.package.precisions import TRAITS
from toolkit.sources.onnx_file import OnnxNetwork, network_graph

Program = TypeVar("Program")

INPUT = "images"
OPSET = TRAITS["fp32"].opset


class _Tapped(torch.nn.Module):
    """Also gives the network's dense outputs: they prove more than a few boxes, or none, can."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.training = False

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        dense = self.pipeline.dense(images)
        taps = dense if self.pipeline.decoder else []
        return (*self.pipeline.finish(dense), *taps)


def _trace_to_onnx(
    module: torch.nn.Module, examples: tuple, inputs: list[str], outputs: list[str], path: Path
) -> None:
    torch.onnx.export(
        module,
        examples,
        str(path),
        dynamo=False,
        opset_version=OPSET,
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
    )


def _by_tracing(pipeline: Pipeline, example: Tensor, names: list[str], onnx: Path) -> Path:
    tapped: torch.nn.Module = _Tapped(pipeline)
    if pipeline.contains(torch.jit.ScriptModule):
        # The exporter cannot trace through TorchScript by itself.
        tapped = torch.jit.trace(tapped, example, check_trace=False)
    _trace_to_onnx(tapped, (example,), [INPUT], names, onnx)
    program = onnx.with_name("model.torchscript")
    traced = torch.jit.trace(pipeline, example, check_trace=False)
    _save(torch.jit.save, torch.jit.freeze(traced.eval()), program)
    return program


def _by_export(pipeline: Pipeline, example: Tensor, names: list[str], onnx: Path) -> Path:
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    converted = torch.onnx.export(
        torch.export.export(_Tapped(pipeline), (example,), dynamic_shapes=shapes),
        dynamo=True,
        opset_version=OPSET,
        input_names=[INPUT],
        output_names=names,
        verbose=False,
    )
    assert converted
    _name_by_module(converted.model.graph)
    graphs.save(converted.model, onnx)
    program = onnx.with_name("model.pt2")
    exported = torch.export.export(pipeline, (example,), dynamic_shapes=shapes)
    exported.example_inputs = None
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    _save(torch.export.save, exported, program)
    return program


def _name_by_module(graph: ir.Graph) -> None:
    """As tracing does, so that a profile of the engine can name the modules."""
    for number, node in enumerate(graph):
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            *modules, _ = ast.literal_eval(scopes)
            path = re.split(r"\.(?!\d)", modules[-1] if modules else "")
            node.name = "/".join(["", *path[1:], f"{node.op_type}_{number}"])  # without _Tapped's own


class _Cut(torch.nn.Module):
    """The pipeline without its ONNX network, whose outputs become inputs and whose input an output."""

    def __init__(self, pipeline: Pipeline, network: OnnxNetwork) -> None:
        super().__init__()
        self.tapped, self.network = _Tapped(pipeline), network
        self.training = False

    def forward(self, images: Tensor, *stand_ins: Tensor) -> tuple[Tensor | None, ...]:
        self.network.stand_ins = stand_ins
        try:
            return (*self.tapped(images), self.network.received)
        finally:
            self.network.stand_ins = ()


def _by_splicing(is_fixed: bool, pipeline: Pipeline, example: Tensor, names: list[str], onnx: Path) -> None:
    network = pipeline.contains(OnnxNetwork)
    assert network
    pipeline(example)
    inputs = [INPUT, *(f"network_output_{index}" for index in range(len(network.latest)))]
    frame = onnx.with_name("frame.onnx")
    _trace_to_onnx(
        _Cut(pipeline, network), (example, *network.latest), inputs, [*names, "network_input"], frame
    )
    frozen = None if is_fixed else network.form.batch
    graphs.save(splice(ir.load(frame), network_graph(network.path)[0], inputs[1:], frozen), onnx)


@dataclass(frozen=True)
class Exporter:
    name: str
    write: Callable[[Pipeline, Tensor, list[str], Path], Path | None]  # writes the ONNX, returns the program
    fixed_batch: int | None = None  # the only batch size that its graph will take


def exporters(pipeline: Pipeline) -> list[Exporter]:
    """In the order to try them. Tracing is several times as fast, and alone reads TorchScript."""
    if network := pipeline.contains(OnnxNetwork):
        return [
            Exporter("wrapping the ONNX file", functools.partial(_by_splicing, False)),
            Exporter(
                "wrapping it at its own batch size", functools.partial(_by_splicing, True), network.form.batch
            ),
        ]
    tracing = Exporter("tracing", _by_tracing)
    if pipeline.contains(torch.jit.ScriptModule):
        return [tracing]
    return [tracing, Exporter("torch.export", _by_export)]


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Hold back the exporters' chatter. Their warnings are kept, to explain a failed batch check."""
    verbose = logging.getLogger("toolkit").isEnabledFor(logging.DEBUG)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        # nn.Transformer's fused fast path has no ONNX form.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        # PyTorch's C++ prints whole graphs to descriptor 1 when an export fails.
        stack.callback(os.close, saved := os.dup(1))
        stack.callback(os.dup2, saved, 1)
        os.dup2(stack.enter_context(Path(os.devnull).open("wb")).fileno(), 1)
        if not verbose:
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            logging.disable(logging.ERROR)
            stack.callback(logging.disable, logging.NOTSET)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield caught


def suspects(caught: Sequence[warnings.WarningMessage]) -> list[str]:
    """The lines at which tracing turned something that varies into a constant."""
    causes = {
        "Iterating over a tensor": "a Python loop over a tensor is unrolled",
        "Using len": "len() freezes a size",
        "to a Python integer": "int() freezes a size",
        "to a Python index": "a size is frozen as a Python index",
        "to a Python number": ".item() freezes a value",
        "to a Python list": ".tolist() freezes values",
        "to a NumPy array": ".numpy() freezes values",
        "to a Python boolean": "a Python condition is frozen",
    }
    found = {
        f"{cause} at {Path(warning.filename).name}:{warning.lineno}": "site-packages" in warning.filename
        for text, cause in causes.items()
        for warning in caught
        if text in str(warning.message) and not Path(warning.filename).is_relative_to(Path(__file__).parent)
    }
    return sorted(found, key=found.__getitem__)[:3]  # the user's own code first


def _save(save: Callable[[Program, io.BytesIO], None], program: Program, path: Path) -> None:
    """Through memory, since PyTorch aborts the process if the disk fills under its own writer."""
    save(program, content := io.BytesIO())
    with zipfile.ZipFile(content) as saved, zipfile.ZipFile(path, "w") as kept:
        # Those hold the paths and the text of the model's source files.
        for entry in (each for each in saved.infolist() if not each.filename.endswith(".debug_pkl")):
            kept.writestr(zipfile.ZipInfo(entry.filename), saved.read(entry))
