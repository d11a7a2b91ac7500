"""Running a graph on the CPU during an export."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
import torch
from onnxruntime import InferenceSession

from toolkit.export.passes.graphs import save
from toolkit.runtime.backends.ort_session import cpu_session


def session_of(path: Path, optimise: bool = True) -> InferenceSession:
    """On as many cores as PyTorch has, which is this export's share of them."""
    return cpu_session(path, optimise, torch.get_num_threads())


@contextmanager
def observing(model: ir.Model, values: Sequence[ir.Value], scratch: Path) -> Iterator[InferenceSession]:
    """A CPU session of the unoptimised graph, in which `values` are outputs too."""
    graph = model.graph
    count = len(graph.outputs)
    graph.outputs.extend(value for value in dict.fromkeys(values) if not value.is_graph_output())
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        try:
            save(model, Path(folder, "observed.onnx"))
        finally:
            while len(graph.outputs) > count:
                graph.outputs.pop()
        yield session_of(Path(folder, "observed.onnx"), optimise=False)
