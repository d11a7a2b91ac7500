"""Find the nodes whose values FP16 cannot hold, by running the FP32 graph on real images."""

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from toolkit.export.passes.fp16 import FLOAT, FP16_MAX, convertible
from toolkit.export.passes.graphs import constant, infer_types, operands, tidy, watch
from toolkit.export.passes.sessions import observing
from toolkit.system.threads import ahead

HIGHEST = FP16_MAX / 4  # leaves room for images that were not seen
LOWEST = 6.2e-5  # FP16's smallest full-precision number

_MOST_AT_ONCE = 4  # images
_DIVIDING = {"Sqrt", "Pow", "Reciprocal", "Log", "Div", "Expand"}


def out_of_range(model: ir.Model, batches: Iterable[np.ndarray], scratch: Path) -> tuple[str, ...]:
    """The names of the nodes that must stay FP32, in the graph's order."""
    infer_types(model)
    nodes = convertible(model.graph)
    values = {
        value: None for node in nodes for value in (*operands(node), *node.outputs) if value.dtype == FLOAT
    }
    computed = [value for value in values if value.const_value is None]
    peaks = dict(zip(computed, _peaks(model, computed, batches, scratch), strict=True))
    risky = {value for value, peak in peaks.items() if peak > HIGHEST or 0 < peak < 16 * LOWEST}
    for value in values:
        if value.const_value is not None and _does_not_fit(value.const_value.numpy()):
            risky.add(value)
            # An epsilon protects a division only if the sum stays FP32 all the way there.
            frontier = [use.node for use in value.uses() if np.abs(value.const_value.numpy()).max() < LOWEST]
            while frontier:
                output = frontier.pop().outputs[0]
                if dividers := [use.node for use in output.uses() if use.node.op_type in _DIVIDING]:
                    risky.add(output)
                    frontier += [node for node in dividers if node.op_type != "Div"]
    return tuple(str(node.name) for node in nodes if risky.intersection((*operands(node), *node.outputs)))


def _does_not_fit(array: np.ndarray) -> bool:
    # Anything vast is a mask, whose meaning survives being clipped.
    sizes = np.abs(array[np.abs(array) < 1e30])
    peak = float(sizes.max(initial=0))
    return peak > HIGHEST or (0 < peak < LOWEST and (array.size == 1 or array.ndim > 1))


def _peaks(
    model: ir.Model, values: list[ir.Value], batches: Iterable[np.ndarray], scratch: Path
) -> np.ndarray:
    graph, peaks = model.graph, np.zeros(len(values))
    if not values:
        return peaks
    # Reduced inside the graph, so that no more than a few activations are alive at once.
    flat = constant(graph, np.array([-1], np.int64), "ranges")
    watched = []
    for value in values:
        row = watch(graph, "Reshape", value, flat)
        watched += [watch(graph, kind, row, keepdims=0) for kind in ("ReduceMax", "ReduceMin")]
    with observing(model, watched, scratch) as session:
        # Several images at once, since a reduction to one number takes only one core.
        names, threads = [value.name for value in watched], min(torch.get_num_threads(), _MOST_AT_ONCE)
        feeds = ({graph.inputs[0].name: batch} for batch in batches)
        for run in ahead(functools.partial(session.run, names), feeds, threads, threads):
            # FP16 has these too.
            ends = np.nan_to_num(np.reshape(run.result(), (-1, 2)), nan=0, posinf=0, neginf=0)
            peaks = np.maximum(peaks, np.abs(ends).max(axis=1))
    tidy(model)
    return peaks
