"""Running a graph on the CPU during an export."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxruntime import InferenceSession

from toolkit.export.passes.graphs import save
from toolkit.runtime.backends.ort_session import cpu_session


class _AtFixedBatch:
    """Takes a batch of any size, in as many runs as that needs."""

    def __init__(self, session: InferenceSession, batch: int) -> None:
        self._session, self._batch = session, batch

    def run(self, names: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        ((name, images),), size = feed.items(), self._batch
        picks = np.arange(-(-len(images) // size) * size).reshape(-1, size) % len(images)
        runs = [self._session.run(names, {name: images[each]}) for each in picks]
        # What has no batch axis is only ever watched, and then for one image.
        return [
            np.concatenate(parts)[: len(images)] if np.shape(parts[0])[:1] == (size,) else parts[0]
            for parts in zip(*runs, strict=True)
        ]


def session_of(path: Path, optimise: bool = True) -> InferenceSession:
    """On as many cores as PyTorch has, which is this export's share of them."""
    session = cpu_session(path, optimise, torch.get_num_threads())
    batch = session.get_inputs()[0].shape[0]
    return _AtFixedBatch(session, batch) if isinstance(batch, int) else session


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
