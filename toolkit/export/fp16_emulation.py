"""Run an FP16 graph on the CPU with a GPU's rounding.

ONNX Runtime's CPU provider runs most FP16 operators in FP32 and skips the casts between them, so an
overflow there passes unseen. Here every node's result really passes through FP16.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.accuracy.matching import relative_error
from toolkit.export.passes.fp16 import FLOAT, HALF
from toolkit.export.passes.graphs import append, infer_types, operands, tidy
from toolkit.export.passes.sessions import observing

_DIVERGED = 0.05  # relative error


def _rounding(path: Path) -> tuple[ir.Model, list[ir.Value]]:
    """The graph with FP32 arithmetic and FP16 storage, and the values that are so stored."""
    model = ir.load(path)
    infer_types(model)
    graph, stored = model.graph, []
    for node in [node for node in graph if node.op_type != "Cast"]:
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == HALF:
                node.replace_input_with(index, append(graph, "Cast", value, to=int(FLOAT)))
        for value in [value for value in node.outputs if value.dtype == HALF]:
            uses, value.dtype = list(value.uses()), FLOAT  # taken before the cast becomes one
            rounded = append(graph, "Cast", value, to=int(HALF))
            rounded.dtype = HALF
            for use in uses:
                use.node.replace_input_with(use.idx, rounded)
            stored.append(value)
    tidy(model)
    return model, stored


def run_half(path: Path, inputs: np.ndarray, scratch: Path) -> list[np.ndarray]:
    model, _ = _rounding(path)
    with observing(model, [], scratch) as session:
        return session.run(None, {model.graph.inputs[0].name: inputs})


def _after_top_k(graph: ir.Graph) -> set[ir.Value]:
    values: set[ir.Value] = set()
    for node in graph:
        if node.op_type == "TopK" or values.intersection(operands(node)):
            values.update(node.outputs)
    return values


def _error(exact: np.ndarray, rounded: np.ndarray, any_order: bool) -> float:
    """Near-ties swap places in a TopK, which moves values and harms nothing."""
    if any_order:
        exact, rounded = np.sort(exact, axis=None), np.sort(rounded, axis=None)
    return relative_error(exact, rounded.astype(np.float16))


def first_divergence(full: Path, half: Path, inputs: np.ndarray, scratch: Path) -> str:
    """Where the FP16 graph first leaves the FP32 one, as a sentence."""
    rounding, stored = _rounding(half)
    exact = ir.load(full)
    by_node = {(node.name, value.index()): value for node in exact.graph for value in node.outputs}
    pairs = [(by_node[node.name, value.index()], value) for value in stored if (node := value.producer())]
    errors = np.zeros(len(pairs))
    wanted, found = ([pair[side] for pair in pairs] for side in (0, 1))
    ranked = _after_top_k(rounding.graph)
    with observing(exact, wanted, scratch) as first, observing(rounding, found, scratch) as second:
        for image in inputs:
            feed = {exact.graph.inputs[0].name: image[None]}
            runs = (s.run([v.name for v in values], feed) for s, values in ((first, wanted), (second, found)))
            with np.errstate(over="ignore", invalid="ignore"):
                now = [_error(a, b, value in ranked) for a, b, value in zip(*runs, found, strict=True)]
            errors = np.maximum(errors, now)
    index = int(np.argmax(errors > _DIVERGED) if (errors > _DIVERGED).any() else errors.argmax())
    node = found[index].producer()
    assert node
    how = "is not finite" if np.isinf(errors[index]) else f"is off by {errors[index]:.1%}"
    which = (
        "The first layer that diverges" if errors[index] > _DIVERGED else "No layer diverges; the furthest"
    )
    return f"{which} is {node.name} ({node.op_type}), whose result {how}."
