"""Convert a graph's layers to FP16, leaving its input scaling and box decoding in FP32.

The libraries' converters pass through FP16 between two nodes that they were told to leave alone,
which would round the very values that those nodes protect.
"""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from toolkit.export.passes.graphs import append, constant, infer_types, operands, subgraphs, tidy

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
FP16_MAX = 65504.0

# Long sums and coordinates outgrow FP16's 11 bits.
_ALWAYS_FP32 = {"Cast", "CastLike", "CumSum", "Range", "TopK", "GridSample", "RoiAlign", "NonMaxSuppression"}
_ALWAYS_FP32 |= {"ReduceL2", "ReduceSumSquare", "LpNormalization", "InstanceNormalization"}


def is_layer(node: ir.Node) -> bool:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return False
    weights = next((value.const_value for value in operands(node) if value.const_value is not None), None)
    if weights is None or weights.shape == (4, 4):  # that one turns centres and sizes into corners
        return False
    # YOLO decodes a box edge as a mean over bins, and writes that as a convolution by 0, 1, 2, ...
    return not (1 < weights.size <= 64 and np.array_equal(weights.numpy().ravel(), np.arange(weights.size)))


def _features(node: ir.Node) -> list[ir.Value]:
    """A node's operands, less those that only say where to look. Computing those is box decoding."""
    values = operands(node)
    if node.op_type in ("GridSample", "RoiAlign"):
        return values[:1]
    # RT-DETR and its kin refine their boxes layer by layer, and embed each new set of four coordinates.
    weights = values[1].const_value if node.op_type == "MatMul" else None
    embeds_boxes = weights is not None and len(weights.shape) == 2 and weights.shape[0] == 4
    return [] if embeds_boxes else values


def convertible(graph: ir.Graph) -> list[ir.Node]:
    """The learned layers, and the nodes that carry features from one to another."""
    layers = {node for node in graph if is_layer(node)}
    after, before = set(layers), set(layers)
    for node in graph:
        if any(value.producer() in after for value in operands(node)):
            after.add(node)
    for node in reversed(graph):
        if node in before:
            before.update(made for v in _features(node) if v.dtype == FLOAT and (made := v.producer()))
    return [
        node
        for node in graph
        if node in after and node in before
        if node.op_type not in _ALWAYS_FP32 and not node.domain and not subgraphs(node)
    ]


def to_half(model: ir.Model, keep: Collection[str] = ()) -> None:
    """Convert in place. Inputs, outputs and the nodes named in `keep` stay FP32."""
    graph = model.graph
    infer_types(model)
    chosen = {node for node in convertible(graph) if node.name not in keep}
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in casts:
            if value.const_value is not None:
                array = value.const_value.numpy()
                # A mask's -inf stays -inf; its "very negative" stays finite.
                array = np.where(np.isfinite(array), array.clip(-FP16_MAX, FP16_MAX), array)
                casts[value, dtype] = constant(graph, array.astype(np.float16), str(value.name))
            else:
                casts[value, dtype] = append(graph, "Cast", value, to=int(dtype))
                casts[value, dtype].dtype = dtype
        return casts[value, dtype]

    halved: set[ir.Value] = set()
    for node in [node for node in graph if node in chosen]:
        schema = onnx.defs.get_schema(node.op_type, graph.opset_imports[""])
        converted = set()
        for index, value in enumerate(node.inputs):
            formal = schema.inputs[min(index, len(schema.inputs) - 1)]
            if value is not None and (value.dtype == FLOAT or value in halved):
                takes_half = "tensor(float16)" in formal.types
                node.replace_input_with(index, cast(value, HALF if takes_half else FLOAT))
                converted.add(formal.type_str if takes_half else None)
        for index, value in enumerate(node.outputs):
            if schema.outputs[min(index, len(schema.outputs) - 1)].type_str in converted:
                readers = [use for use in value.uses() if use.node not in chosen]
                value.dtype = HALF
                halved.add(value)
                for use in readers:
                    use.node.replace_input_with(use.idx, cast(value, FLOAT))
    for index, value in enumerate(graph.outputs):
        if value in halved:
            graph.outputs[index] = output = cast(value, FLOAT)
            name, value.name = value.name, f"{value.name}/fp16"
            output.name, output.shape = name, value.shape
    tidy(model)
