"""Put an existing ONNX network between wtk's input scaling and its decoder."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from toolkit.export.passes.graphs import append, constant, tidy
from toolkit.sources.onnx_reading import SIZES_INPUT


def splice(frame: ir.Model, network: ir.Model, stand_ins: Sequence[str], batch: int | None) -> ir.Model:
    """In `frame`, the network's outputs are the inputs `stand_ins`, and its input is the last output.

    Where the network spells out `batch` as its batch size, that is freed.
    """
    from onnxscript.version_converter import convert_version

    opset = max(frame.opset_imports[""], network.opset_imports[""])
    for model in (frame, network):
        if model.opset_imports[""] < opset:
            convert_version(model, opset, fallback=True)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(network)
    _supply_sizes(network.graph)
    (source,) = network.graph.inputs
    if batch and source.shape and isinstance(source.shape[0], int):
        _free_batch(network.graph, batch)

    graph, inner = frame.graph, network.graph
    results, nodes, weights = list(inner.outputs), list(inner), list(inner.initializers.values())
    inner.outputs.clear()
    inner.initializers.clear()
    inner.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = f"network/{value.name}"
        if value.const_value is None:
            value.shape = None  # it may spell out the batch size
        else:
            value.const_value.name = value.name
            graph.register_initializer(value)
    graph.extend(nodes)
    source.replace_all_uses_with(graph.outputs.pop())
    for value in [value for value in graph.inputs if value.name in stand_ins]:
        value.replace_all_uses_with(results[stand_ins.index(str(value.name))])
        graph.inputs.remove(value)
    frame.opset_imports.update(network.opset_imports)
    frame.ir_version = max(frame.ir_version, network.ir_version)
    tidy(frame)
    return frame


def _supply_sizes(graph: ir.Graph) -> None:
    """Boxes are scaled to the canvas, so every image's size is that of the input."""
    for sizes in [value for value in graph.inputs if value.name == SIZES_INPUT]:
        graph.inputs.remove(sizes)
        shape = append(graph, "Shape", graph.inputs[0])
        one = append(graph, "Gather", shape, constant(graph, np.array([[3, 2]], np.int64), SIZES_INPUT))
        batch = append(graph, "Gather", shape, constant(graph, np.array([0], np.int64), SIZES_INPUT))
        target = append(graph, "Concat", batch, constant(graph, np.array([2], np.int64), SIZES_INPUT), axis=0)
        every = append(graph, "Expand", one, target)
        sizes.replace_all_uses_with(append(graph, "Cast", every, to=int(sizes.dtype or ir.DataType.INT64)))


def _free_batch(graph: ir.Graph, batch: int) -> None:
    """Free the batch size where a static export fixed it. The batch check tells if that was enough."""
    for node in list(graph):
        target = node.inputs[-1] if node.op_type in ("Reshape", "Resize") else None
        if target is None or target.const_value is None or target.const_value.dtype != ir.DataType.INT64:
            continue
        sides, stem = target.const_value.numpy(), str(node.name)
        if not sides.size or sides[0] != batch:
            continue
        size = append(graph, "Shape", graph.inputs[0], end=1)
        rest = constant(graph, sides[1:], stem)
        node.replace_input_with(len(node.inputs) - 1, append(graph, "Concat", size, rest, axis=0))
