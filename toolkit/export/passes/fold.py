"""Fold away whatever depends on the batch size but not on the images.

Masks, position embeddings and shape arithmetic are what ONNX Runtime leaves on the CPU, and one such
node rules out CUDA graphs. Constant folding misses them, since they start from the dynamic shape. So
the graph is run at three batch sizes, and each such tensor is replaced by the rule that it follows.
The batch check then checks the result at other sizes.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from toolkit.export.passes.graphs import append, constant, operands, subgraphs, tidy, watch
from toolkit.export.passes.sessions import observing
from toolkit.sources.onnx_reading import QUANTIZERS

SIZES = (1, 2, 3)

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Where", "And", "Or", "Max", "Min", "Greater", "Less", "Equal"}
_DATA_SHAPED = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_SHAPED_BY_OPERAND = {"Reshape", "Expand", "Slice", "TopK", "Tile", "Pad", "Split", "Resize"}

SeenShapes = dict[ir.Value, list[tuple[int, ...]]]  # a value's shape at each of SIZES


def fold(
    model: ir.Model,
    inputs: np.ndarray,
    scratch: Path,
    is_quantized: bool = False,
    fixed_batch: int | None = None,
) -> None:
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    tidy(model)
    if fixed_batch:  # every shape is known, so each runtime's own folding does it
        return
    graph = model.graph
    # Folding a weight's quantizer would leave it a float.
    live = _image_dependent(graph, QUANTIZERS if is_quantized else ())
    readers = [node for node in graph if node.outputs[0] in live]
    frontier = {v: None for n in readers for v in operands(n) if v not in live and _computed_in(graph, v)}
    shaped = {
        value: None
        for node in readers
        if node.op_type in _BROADCASTING or node.op_type in ("Reshape", "MatMul", "Concat")
        for value in (*operands(node), *node.outputs)
    }
    sides = [node.outputs[0] for node in graph if _reads_a_side(node) and node.outputs[0] not in live]
    samples, shapes = _observe(model, list(dict.fromkeys([*frontier, *sides])), list(shaped), inputs, scratch)

    for node in readers:
        if node.op_type == "Reshape" and node.inputs[1] in frontier:
            _fix_reshape(graph, node, shapes[node.outputs[0]])
    for value in frontier:
        _replace(graph, value, samples[value], shapes, live)
    # What follows no simple rule, such as indices into the batch, stays. Its fixed sides do not.
    for value in sides:
        if all(np.array_equal(samples[value][0], array) for array in samples[value]):
            value.replace_all_uses_with(constant(graph, samples[value][0], str(value.name)))
    for node in readers:
        _drop_zero_addend(node, shapes)
    for node in readers:
        _drop_nan_guard(node)
    if any(subgraphs(node) for node in graph):
        from onnxscript.optimizer import fold_constants

        tidy(model)
        fold_constants(model)  # takes the branch of an If whose condition is now constant
    tidy(model)


def _reads_a_side(node: ir.Node) -> bool:
    source = node.inputs[0].producer() if node.op_type == "Gather" and node.inputs[0] else None
    return source is not None and source.op_type == "Shape" and not node.outputs[0].is_graph_output()


def _computed_in(graph: ir.Graph, value: ir.Value) -> bool:
    producer = value.producer()
    is_sequence = producer is not None and "Sequence" in producer.op_type.removesuffix("FromSequence")
    return producer is not None and producer.graph is graph and not is_sequence


def _image_dependent(graph: ir.Graph, kept: Collection[str]) -> set[ir.Value]:
    """With the results of the operators `kept`."""
    live: set[ir.Value] = set(graph.inputs)
    ragged: set[ir.Value] = set()  # even the shape depends on the images
    for node in graph:
        reads, kind = operands(node), node.op_type
        if kind in ("Shape", "Size") and reads[0] not in ragged:
            continue
        if not (kind.startswith("Random") or kind in kept or live.intersection(reads)):
            continue
        live.update(node.outputs)
        if (
            ragged.intersection(reads)
            or kind in _DATA_SHAPED
            or kind in ("Range", "ConstantOfShape", "Loop")
            or (kind == "If" and reads[0] in live)
            or (kind in _SHAPED_BY_OPERAND and live.intersection(reads[1:]))
        ):
            ragged.update(node.outputs)
    return live


def _observe(
    model: ir.Model, values: list[ir.Value], shaped: list[ir.Value], inputs: np.ndarray, scratch: Path
) -> tuple[dict[ir.Value, list[np.ndarray]], SeenShapes]:
    graph = model.graph
    wanted = values + [watch(graph, "Shape", value) for value in shaped]
    with observing(model, wanted, scratch) as session:
        names = [value.name for value in wanted]
        runs = [session.run(names, {graph.inputs[0].name: inputs[:size]}) for size in SIZES]
    arrays = [[np.asarray(run[index]) for run in runs] for index in range(len(wanted))]
    shapes = [[tuple(shape.tolist()) for shape in each] for each in arrays[len(values) :]]
    return dict(zip(values, arrays, strict=False)), dict(zip(shaped, shapes, strict=True))


def _fix_reshape(graph: ir.Graph, node: ir.Node, shapes: Sequence[tuple[int, ...]]) -> None:
    """A target in which one axis varies needs no arithmetic: that axis is -1."""
    target = node.inputs[1]
    assert target
    if len({len(shape) for shape in shapes}) > 1 or 0 in shapes[0]:
        return
    sides = [side[0] if len(set(side)) == 1 else -1 for side in zip(*shapes, strict=True)]
    if sides.count(-1) == 1 and shapes[2][sides.index(-1)] == 3 * shapes[0][sides.index(-1)]:
        node.replace_input_with(1, constant(graph, np.array(sides, np.int64), f"{node.name}/shape"))
        node.attributes.pop("allowzero", None)


def _replace(
    graph: ir.Graph, value: ir.Value, arrays: list[np.ndarray], shapes: SeenShapes, live: set
) -> None:
    uses = [use for use in value.uses() if use.node.graph is not graph or use.node.outputs[0] in live]
    first, stem = arrays[0], str(value.name)
    if not uses:
        return
    if all(np.array_equal(first, array) for array in arrays):
        new = constant(graph, first, stem)
    elif _is_affine(arrays):
        new = _affine(graph, first, arrays[1], stem)
    elif _is_repeated(arrays):
        one = constant(graph, first, stem)
        for use in uses:
            use.node.replace_input_with(use.idx, _repeat_for(use.node, one, arrays, shapes, live))
        return
    else:
        return
    for use in uses:
        use.node.replace_input_with(use.idx, new)


def _is_affine(arrays: list[np.ndarray]) -> bool:
    one, two, three = arrays
    small = one.dtype == np.int64 and one.ndim <= 1 and one.shape == two.shape == three.shape
    return small and np.array_equal(three - two, two - one)


def _affine(graph: ir.Graph, at_one: np.ndarray, at_two: np.ndarray, stem: str) -> ir.Value:
    slope = (at_two - at_one).astype(np.int64)
    batch = append(
        graph, "Gather", append(graph, "Shape", graph.inputs[0]), constant(graph, np.int64(0), stem)
    )
    scaled = append(graph, "Mul", batch, constant(graph, slope, stem))
    return append(graph, "Add", scaled, constant(graph, at_one - slope, stem))


def _is_repeated(arrays: list[np.ndarray]) -> bool:
    one = arrays[0]
    return one.shape[:1] == (1,) and all(
        array.shape == (size, *one.shape[1:]) and bool((array == one).all())
        for size, array in zip(SIZES, arrays, strict=True)
    )


def _repeat_for(
    node: ir.Node, one: ir.Value, arrays: list[np.ndarray], shapes: SeenShapes, live: set
) -> ir.Value:
    """`one` with as much of a batch axis as `node` needs, by the means that costs least."""
    graph, first, stem = one.graph, arrays[0], str(one.name)
    assert graph
    batched = [
        value
        for value in operands(node)
        if value in live and [shape[:1] for shape in shapes.get(value, ())] == [(size,) for size in SIZES]
    ]
    if batched and node.op_type in _BROADCASTING and len(shapes[batched[0]][0]) == first.ndim:
        return one
    if not batched or first.dtype != np.float32 or first.ndim < 2 or len(shapes[batched[0]][0]) < 2:
        return append(
            graph, "Expand", one, _affine(graph, np.array(first.shape), np.array(arrays[1].shape), stem)
        )
    # Add a zero for each image. Shape arithmetic would cost ONNX Runtime its channels-last graphs.
    axes = np.arange(1, len(shapes[batched[0]][0]), dtype=np.int64)
    bounds = (constant(graph, bound, stem) for bound in (axes * 0, axes * 0 + 1, axes))
    corner = append(graph, "Slice", batched[0], *bounds)
    zeros = append(graph, "Cast", append(graph, "Greater", corner, corner), to=int(ir.DataType.FLOAT))
    column = constant(graph, np.array([-1] + [1] * (first.ndim - 1), np.int64), stem)
    return append(graph, "Add", one, append(graph, "Reshape", zeros, column))


def _bypass(node: ir.Node, value: ir.Value) -> None:
    if not node.outputs[0].is_graph_output():
        node.outputs[0].replace_all_uses_with(value)


def _drop_zero_addend(node: ir.Node, shapes: SeenShapes) -> None:
    """An attention mask that hides nothing is a tensor of zeros."""
    if node.op_type != "Add":
        return
    for kept, other in (operands(node), operands(node)[::-1]):
        is_zero = other.const_value is not None and not other.const_value.numpy().any()
        if is_zero and shapes.get(kept) == shapes[node.outputs[0]]:
            _bypass(node, kept)


def _drop_nan_guard(node: ir.Node) -> None:
    """PyTorch guards attention against fully masked rows. With no mask left, that only blocks fusion."""
    if node.op_type != "Where":
        return
    test, _, weights = operands(node)
    is_nan, softmax = test.producer(), weights.producer()
    if is_nan and is_nan.op_type == "IsNaN" and is_nan.inputs[0] is weights:
        logits = operands(softmax)[0].producer() if softmax and softmax.op_type == "Softmax" else None
        if logits and logits.op_type == "MatMul":
            _bypass(node, weights)
