"""Pad convolutions with channels of zeros, up to the multiple that tensor cores take.

A pose head has 51 channels for COCO's 17 keypoints. TensorRT-RTX pads such a layer's input in a copy at
every call, and then runs an older, slower kernel.
"""

import numpy as np
import onnx_ir as ir

from toolkit.export.passes.graphs import constant, infer_types, leading, tidy

MULTIPLE = 8

# These stay finite on zeros, and keep channels apart. SiLU is exported as a Sigmoid and a Mul.
_ACTIVATIONS = {"Sigmoid", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid", "Tanh", "Mul"}


def pad_channels(model: ir.Model) -> None:
    """A convolution that reads the new channels weighs them by 0. For any other reader they are cut off."""
    graph = model.graph
    for node in [node for node in graph if _is_plain_convolution(node)]:
        channels = len(_array(node, 1))
        values, extra = _activations(node.outputs[0]), -channels % MULTIPLE
        # A narrower one gains nothing. YOLO's box decoding is one, and FP16 knows that by its weights.
        if channels < MULTIPLE or not extra or any(value.is_graph_output() for value in values):
            continue
        uses = [use for value in values for use in value.uses() if use.node.outputs[0] not in values]
        for index in (index for index, value in enumerate(node.inputs) if index and value):
            _pad(node, index, 0, extra)
        for reader, index in uses:
            if _is_plain_convolution(reader):
                _pad(reader, 1, 1, extra)
            elif value := reader.inputs[index]:
                reader.replace_input_with(index, leading(graph, value, channels, 1, "channels"))
    tidy(model)
    infer_types(model)


def _is_plain_convolution(node: ir.Node) -> bool:
    is_constant = all(value is None or value.const_value is not None for value in node.inputs[1:])
    return node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1 and is_constant


def _activations(first: ir.Value) -> list[ir.Value]:
    """With the values that activations make of it alone."""
    values = [first]
    for value in values:
        for node in value.consumers():
            is_new = node.op_type in _ACTIVATIONS and node.outputs[0] not in values
            if is_new and all(each in values for each in node.inputs):
                values.append(node.outputs[0])
    return values


def _array(node: ir.Node, index: int) -> np.ndarray:
    value = node.inputs[index]
    assert value and value.const_value is not None
    return value.const_value.numpy()


def _pad(node: ir.Node, index: int, axis: int, extra: int) -> None:
    """Into a new constant, since other nodes may share the old one."""
    array, graph = _array(node, index), node.graph
    assert graph
    widths = [(0, extra * (each == axis)) for each in range(array.ndim)]
    node.replace_input_with(index, constant(graph, np.pad(array, widths), f"{node.name}/padded"))
