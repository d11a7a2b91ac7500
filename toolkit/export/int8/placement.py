"""Which convolutions can be INT8, and where quantizers go so that TensorRT fuses them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.export.passes.fp16 import convertible, is_layer
from toolkit.export.passes.graphs import append, operands, tidy
from toolkit.export.passes.sessions import observing

NodeInput = tuple[str, int]  # a node's name, and which of its inputs

# They only move values about, so TensorRT runs them in INT8 if both sides have one scale.
_MOVING = {"Concat", "MaxPool", "Resize", "Split", "Slice"}
_POINTWISE = {
    "Relu",
    "LeakyRelu",
    "Clip",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Mul",
    "Add",
    "BatchNormalization",
}


def _reaching(nodes: Iterable[ir.Node], is_goal: Callable[[ir.Node], bool], forwards: bool) -> set[ir.Node]:
    """The nodes from which a goal is met before any other learned layer."""
    found: set[ir.Node] = set()
    for node in reversed(list(nodes)) if forwards else nodes:
        beside = node.successors() if forwards else node.predecessors()
        if any(is_goal(each) or (each in found and not is_layer(each)) for each in beside):
            found.add(node)
    return found


def candidates(graph: ir.Graph, kept_fp32: Collection[str]) -> list[str]:
    """Every convolution but the first, the last ones and those around attention, in the graph's order."""
    nodes = convertible(graph)
    attention = {node for node in nodes if node.op_type == "MatMul" and not is_layer(node)}
    every = [
        node
        for node in nodes
        if node.op_type == "Conv" and is_layer(node) and node.name not in kept_fp32
        if operands(node)[1].const_value is not None
    ]
    inner = _reaching(graph, is_layer, True) & _reaching(graph, is_layer, False)
    attending = _reaching(graph, attention.__contains__, True) | _reaching(
        graph, attention.__contains__, False
    )
    # A model with no others may as well try those.
    return [str(node.name) for node in [each for each in every if each in inner - attending] or every]


def quantized_inputs(graph: ir.Graph, layers: Collection[str]) -> dict[NodeInput, ir.Value]:
    """Each layer's input, and the skip input of a residual Add that follows one."""
    ports, depths = {}, dict[ir.Value, int]()
    for node in graph:
        inputs = operands(node)
        depths |= dict.fromkeys(
            node.outputs, is_layer(node) + max((depths.get(v, 0) for v in inputs), default=0)
        )
        if node.name in layers:
            ports[str(node.name), 0] = inputs[0]
        elif node.op_type == "Add" and all(depths.get(value) for value in inputs):
            skip = int(depths[inputs[1]] <= depths[inputs[0]])
            if _layer_behind(inputs[1 - skip]) in layers:
                ports[str(node.name), skip] = inputs[skip]
    return ports


def _layer_behind(value: ir.Value) -> str | None:
    """The one whose result this is, after at most a normalisation and an activation."""
    node = value.producer()
    while node and node.op_type in _POINTWISE:
        varying = [each for each in operands(node) if each.const_value is None]
        if not varying or (node.op_type == "Add" and len(varying) > 1):
            break
        node = varying[0].producer()
    return node.name if node else None


def shared_ranges(
    graph: ir.Graph, layers: Collection[str], peaks: Mapping[str, float]
) -> dict[NodeInput, float]:
    """The largest magnitude for each quantizer. Those on both sides of a Concat or a MaxPool get the same."""
    ports = quantized_inputs(graph, layers)
    groups = {value: [value] for value in ports.values()}
    for node in reversed(graph):
        reached = [value for value in node.outputs if value in groups]
        if node.op_type in _MOVING and reached:
            moved = operands(node) if node.op_type == "Concat" else operands(node)[:1]
            joined = list({each for value in (*reached, *moved) for each in groups.get(value, [value])})
            groups |= dict.fromkeys(joined, joined)
    quantized = set(ports.values())
    return {
        port: max(peaks[str(each.name)] for each in groups[value] if each in quantized)
        for port, value in ports.items()
    }


def multiplications(model: ir.Model, image: np.ndarray, scratch: Path) -> dict[str, int]:
    """Of each layer, and each product in attention, for one image."""
    graph = model.graph
    nodes = [n for n in convertible(graph) if n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    watched = [
        append(graph, "Shape", value) for node in nodes for value in (*operands(node)[:2], node.outputs[0])
    ]
    with observing(model, watched, scratch) as session:
        shapes = session.run([value.name for value in watched], {graph.inputs[0].name: image[None]})
    tidy(model)
    counts = {}
    for node, source, weights, result in zip(nodes, *(shapes[at::3] for at in range(3)), strict=True):
        places = source if node.op_type == "ConvTranspose" else result
        counts[str(node.name)] = math.prod(
            [*places.tolist(), *(weights[1:] if "Conv" in node.op_type else source[-1:]).tolist()]
        )
    return counts
