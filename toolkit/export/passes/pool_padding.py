"""Write zero padding that a pooling layer reads as concatenation.

TensorRT-RTX 1.6 folds such a Pad into its readers and silently computes other values, in FP32 too.
HGNet's stem, which D-FINE and RT-DETR use, has one.
"""

import numpy as np
import onnx_ir as ir

from toolkit.export.passes.graphs import append, constant, infer_types, leading, tidy


def concatenate_pool_padding(model: ir.Model) -> None:
    graph = model.graph
    pads = [node for node in graph if node.op_type == "Pad"]
    if pads:
        infer_types(model)
    for node in pads:
        (output,) = node.outputs
        pooled = any(use.node.op_type in ("MaxPool", "AveragePool") for use in output.uses())
        if pooled and not output.is_graph_output() and (sides := _zero_padding(node)):
            padded = node.inputs[0]
            assert padded
            for axis, (before, after) in enumerate(sides):
                if before or after:
                    zeros = _zero_slice(graph, padded, axis)
                    padded = append(graph, "Concat", *[zeros] * before, padded, *[zeros] * after, axis=axis)
            output.replace_all_uses_with(padded)
    tidy(model)


def _zero_padding(node: ir.Node) -> list[tuple[int, int]] | None:
    """How many zeros go before and after each axis, if that is all that the node does."""
    data, pads, fill, axes = [*node.inputs, None, None, None][:4]
    if data is None or data.dtype != ir.DataType.FLOAT or pads is None or pads.const_value is None or axes:
        return None
    zero = fill is None or (fill.const_value is not None and not fill.const_value.numpy().any())
    counts = pads.const_value.numpy().reshape(2, -1)
    if not zero or node.attributes.get_string("mode", "constant") != "constant" or counts.min() < 0:
        return None
    return [(int(before), int(after)) for before, after in counts.T]


def _zero_slice(graph: ir.Graph, value: ir.Value, axis: int) -> ir.Value:
    """Made from the value, since a constant could not follow the batch size."""
    edge = leading(graph, value, 1, axis, "padding")
    return append(graph, "Mul", edge, constant(graph, np.float32(0), "padding"))
