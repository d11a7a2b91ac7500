"""Put QuantizeLinear and DequantizeLinear into an FP16 graph."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from toolkit.export.int8.placement import NodeInput
from toolkit.export.passes.fp16 import HALF
from toolkit.export.passes.graphs import append, constant, infer_types, operands, tidy
from toolkit.package.precisions import TRAITS

_STEPS = 127  # on each side of 0


def quantize(model: ir.Model, ranges: Mapping[NodeInput, float]) -> None:
    """In place. Scales are symmetric: one for each input, and one for each output channel of the weights."""
    graph = model.graph
    # Opset 19 only adds to 18.
    graph.opset_imports[""] = max(graph.opset_imports[""], TRAITS["int8"].opset)
    model.ir_version = max(model.ir_version, 9)
    made: dict[ir.Value, ir.Value] = {}  # TensorRT fuses a quantizer only if all its readers share it
    for node in list(graph):
        for index, value in enumerate(operands(node)[:2]):
            if (peak := ranges.get((str(node.name), index))) is None or value.dtype != HALF:
                continue
            if value not in made:
                scale, zero = _parameters(graph, _scale(np.array(peak)), str(value.name))
                made[value] = append(
                    graph,
                    "DequantizeLinear",
                    append(graph, "QuantizeLinear", value, scale, zero),
                    scale,
                    zero,
                )
            node.replace_input_with(index, made[value])
            if node.op_type == "Conv":
                weights = operands(node)[1]
                node.replace_input_with(
                    1, made.get(weights) or made.setdefault(weights, _as_int8(graph, weights))
                )
    tidy(model)
    infer_types(model)


def _scale(peak: np.ndarray) -> np.ndarray:
    """Rounded up, so that nothing is clipped and no scale is 0."""
    return np.nextafter((peak.astype(np.float32) / _STEPS).astype(np.float16), np.float16(np.inf))


def _parameters(graph: ir.Graph, scale: np.ndarray, stem: str) -> tuple[ir.Value, ir.Value]:
    return constant(graph, scale, f"{stem}/scale"), constant(
        graph, np.zeros_like(scale, np.int8), f"{stem}/zero"
    )


def _as_int8(graph: ir.Graph, weights: ir.Value) -> ir.Value:
    assert weights.const_value is not None
    values, stem = weights.const_value.numpy().astype(np.float32), str(weights.name)
    rows = values.reshape(len(values), -1)
    scale = _scale(np.abs(rows).max(1))
    whole = np.rint(rows / scale[:, None]).clip(-_STEPS, _STEPS).astype(np.int8).reshape(values.shape)
    return append(
        graph, "DequantizeLinear", constant(graph, whole, stem), *_parameters(graph, scale, stem), axis=0
    )
