"""Making an ONNX graph take and compute FP32, from which wtk writes each precision itself."""

import numpy as np
import onnx_ir as ir

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def widen(model: ir.Model, image: ir.Value) -> None:
    """FP16 becomes FP32 throughout. A uint8 input becomes FP32 too, with the same numbers."""
    image.dtype = _FLOAT
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.const_value is not None:
                value.const_value = _widened(value.const_value)
            if value.dtype == _HALF:
                value.dtype = _FLOAT
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.as_tensor()))
                elif name in ("to", "dtype") and attribute.value == _HALF:
                    node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            for value in node.outputs:
                if value.dtype == _HALF:
                    value.dtype = _FLOAT
                elif value.dtype == ir.DataType.UINT8 and not value.is_graph_output():
                    value.type = None  # it may be the input's pixels still


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name) if tensor.dtype == _HALF else tensor
