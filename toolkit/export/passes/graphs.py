"""Small things that every pass over an ONNX graph needs."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common as passes

_INLINE_BYTES = 1_900_000_000  # protobuf stops at 2 GB


def save(model: ir.Model, path: Path) -> Path | None:
    """Returns the file of weights, if they had to go beside the graph."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) < _INLINE_BYTES:
        ir.external_data.load_to_model(model)
        ir.save(model, path)
        return None
    ir.save(model, path, external_data=f"{path.name}.data")
    return path.with_name(f"{path.name}.data")


def strip_notes(model: ir.Model) -> None:
    """Exporters note the file and the line that each node came from."""
    passes.ClearMetadataAndDocStringPass()(model)
    model.doc_string = None


def tidy(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)


def infer_types(model: ir.Model, follow_data: bool = False) -> None:
    """Forget the shapes inside the graph, which an exporter may have frozen, and infer them again."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=follow_data)(model)


def fresh_name(graph: ir.Graph, stem: str) -> str:
    count = graph.meta["names"] = graph.meta.get("names", 0) + 1
    return f"{stem}/wtk{count}"


def constant(graph: ir.Graph, array: ArrayLike, stem: str) -> ir.Value:
    name = fresh_name(graph, stem)
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    value = ir.Value(
        name=name, const_value=tensor, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype)
    )
    graph.register_initializer(value)
    return value


def append(graph: ir.Graph, operator: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
    """Add a node at the end; `tidy` moves it to its place."""
    name = fresh_name(graph, f"{inputs[0].name}/{operator}")
    node = ir.node(operator, inputs, attributes, name=name)
    node.outputs[0].name = f"{name}_output"
    graph.append(node)
    return node.outputs[0]


def watch(graph: ir.Graph, operator: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
    """As `append`, but straight after its first input is made, which need then not be held to the end."""
    output, producer = append(graph, operator, *inputs, **attributes), inputs[0].producer()
    if producer and producer.graph is graph:
        graph.insert_after(producer, graph[-1])
    return output


def leading(graph: ir.Graph, value: ir.Value, count: int, axis: int, stem: str) -> ir.Value:
    """The first `count` entries along `axis`."""
    bounds = (constant(graph, np.array([each], np.int64), stem) for each in (0, count, axis))
    return append(graph, "Slice", value, *bounds)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, with those that its branches or its body take from outside."""
    inner = [value for graph in subgraphs(node) for child in graph for value in operands(child)]
    return [value for value in node.inputs if value is not None] + inner
