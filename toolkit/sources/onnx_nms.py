"""Cutting an ONNX graph before its own NMS, which few engines can build and none can capture."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from toolkit.errors import BadInput
from toolkit.package.literals import BoxFormat

_STANDARD = "NonMaxSuppression"
_PLUGIN = re.compile(r"EfficientNMS(_ONNX)?_TRT|BatchedNMS(Dynamic)?_TRT|TRTBatchedNMS")
_RESHAPERS = "Unsqueeze", "Squeeze", "Reshape", "Cast", "Identity"
_FILTERS = {"NonZero", "Compress", _STANDARD}  # what follows them has a shape that depends on the image


@dataclass(frozen=True)
class OwnNms:
    """What the graph's NMS did."""

    operator: str
    iou: float | None  # None if it is an input of the graph
    is_agnostic: bool = False
    multi_label: bool = False
    box_format: BoxFormat | None = None
    background: int | None = None


def nms_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [
        node for node in graph.all_nodes() if node.op_type == _STANDARD or _PLUGIN.fullmatch(node.op_type)
    ]


def cut_before_nms(model: ir.Model, path: Path, stated: OwnNms | None) -> OwnNms | None:
    """The graph then ends at the candidates. `stated` is what the file's metadata says, if anything."""
    graph, nodes = model.graph, nms_nodes(model.graph)
    if not (nodes or stated):
        return None
    is_alone = len(nodes) == 1 and nodes[0].graph is graph
    if is_alone and nodes[0].op_type != _STANDARD:
        outputs, nms = _before_plugin(graph, nodes[0], path)
    elif (
        is_alone and not stated and not any(each.op_type in _FILTERS for each in _ancestors(nodes[0].inputs))
    ):
        outputs, nms = _before_standard(graph, nodes[0], path)
    else:
        nms = stated or OwnNms(_STANDARD, 0)
        nms = OwnNms(_STANDARD, _iou(nodes[0]), nms.is_agnostic) if nodes else nms
        outputs = _dense_outputs(graph, path)
    graph.outputs.clear()
    for value in (value for node in graph for value in node.outputs if value.name in outputs):
        value.name = f"{value.name}/before"
    for name, value in outputs.items():
        graph.outputs.append(_append(graph, "Identity", value))
        graph.outputs[-1].name = name
    used = _ancestors(graph.outputs)
    unused = [node for node in graph if node not in used]
    for node in unused:
        _detach(node)
    graph.remove(unused)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    for domain in set(model.opset_imports) - {node.domain for node in graph.all_nodes()} - {""}:
        del model.opset_imports[domain]
    return nms


def _detach(node: ir.Node) -> None:
    for each in (node, *(inner for part in _subgraphs(node) for inner in part.all_nodes())):
        for index in range(len(each.inputs)):
            each.replace_input_with(index, None)


def _before_plugin(graph: ir.Graph, node: ir.Node, path: Path) -> tuple[dict[str, ir.Value], OwnNms]:
    stated = {name.replace("_", "").lower(): each.value for name, each in node.attributes.items()}
    boxes, scores, *anchors = filter(None, node.inputs)
    if anchors or stated.get("sharelocation") == 0:
        raise _uncut(path, f"its {node.op_type} decodes anchors, or has a box for each class")
    background = stated.get("backgroundclass", stated.get("backgroundlabelid", -1))
    background = background[0] if isinstance(background, Sequence) else background
    nms = OwnNms(
        node.op_type,
        round(stated.get("iouthreshold", 0.5), 6),
        is_agnostic=bool(stated.get("classagnostic")),
        multi_label=True,
        box_format="cxcywh" if stated.get("boxcoding") or stated.get("centerpointbox") else None,
        background=background if background >= 0 else None,
    )
    scores = _append(graph, "Sigmoid", scores) if stated.get("scoreactivation") else scores
    return {"boxes": boxes, "scores": scores}, nms


def _before_standard(graph: ir.Graph, node: ir.Node, path: Path) -> tuple[dict[str, ir.Value], OwnNms]:
    """It takes a score for each class, or the best class's alone, with boxes moved apart by their class."""
    boxes, scores = filter(None, node.inputs[:2])
    across = _append(graph, "Transpose", scores, perm=[0, 2, 1])
    form: BoxFormat | None = "cxcywh" if node.attributes.get_int("center_point_box") else None
    if (labels := _best_labels(graph, scores)) is None:
        return {"boxes": boxes, "scores": across}, OwnNms(
            _STANDARD, _iou(node), multi_label=True, box_format=form
        )

    def has_labels(value: ir.Value) -> bool:
        return any(each.op_type == "ArgMax" for each in _ancestors([value]))

    is_agnostic = True
    if (adding := _origin(boxes)) and adding.op_type == "Add" and has_labels(boxes):
        plain, offset = sorted(filter(None, adding.inputs), key=has_labels)
        boxes, scaling = _shaped_as(graph, plain, boxes), _origin(offset) or adding
        is_agnostic = any(_number(value) == 0 for value in scaling.inputs)
        if has_labels(plain):
            raise _uncut(path, "its boxes depend on their labels")
    elif labels.producer() in _ancestors([boxes]):
        raise _uncut(path, "its boxes depend on their labels")
    outputs = {"boxes": boxes, "scores": across, "labels": _shaped_as(graph, labels, across)}
    return outputs, OwnNms(_STANDARD, _iou(node), is_agnostic, box_format=form)


def _best_labels(graph: ir.Graph, scores: ir.Value) -> ir.Value | None:
    """If the scores are each box's best. A file may take those labels only after NMS, or not at all."""
    ranked = {each.inputs[0] for each in _ancestors([scores]) if each.op_type == "ReduceMax"}
    if best := next((each for each in graph if each.op_type == "ArgMax" and each.inputs[0] in ranked), None):
        return best.outputs[0]
    if (reduction := _origin(scores, "Transpose")) is None or reduction.op_type != "ReduceMax":
        return None
    table, *axes = filter(None, reduction.inputs)
    axis = _number(axes[0]) if axes else reduction.attributes.get_ints("axes", [-1])[0]
    return _append(graph, "ArgMax", table, axis=int(-1 if axis is None else axis))


def _origin(value: ir.Value | None, *further: str) -> ir.Node | None:
    """The node that made its numbers, whatever has changed their type or shape since."""
    while value and (node := value.producer()) and node.op_type in (*_RESHAPERS, *further):
        value = node.inputs[0]
    return value.producer() if value else None


def _shaped_as(graph: ir.Graph, value: ir.Value, like: ir.Value) -> ir.Value:
    return _append(graph, "Reshape", value, _append(graph, "Shape", like))


def _dense_outputs(graph: ir.Graph, path: Path) -> dict[str, ir.Value]:
    """The head's table, through which all passes to the first output; and outputs that bypass it."""
    ends = [
        each
        for each in graph.outputs
        if any(node.op_type in _FILTERS or _subgraphs(node) for node in _ancestors([each]))
    ]
    ends = ends or list(graph.outputs[:1])
    joined = [each for each in _bottlenecks(graph, ends) if (node := each.producer()) and _joins(node)]
    if not joined:
        raise _uncut(path, "no one tensor holds the boxes and the scores before it")
    others = {str(each.name): each for each in graph.outputs if each not in ends}
    return {"candidates": joined[-1], **others}


def _joins(node: ir.Node) -> bool:
    """A head's last step, and not padding with zeros."""
    return node.op_type == "Concat" and all(
        any(each.op_type in ("Conv", "MatMul", "Gemm") for each in _ancestors([value], by_shape=False))
        for value in node.inputs
    )


def _bottlenecks(graph: ir.Graph, ends: Sequence[ir.Value]) -> Iterator[ir.Value]:
    """In order and up to any filter: each value that alone carries the image on to `ends`."""
    needed = _ancestors(ends, by_shape=False)
    nodes = [node for node in graph if node in needed]
    last_use = {value: at for at, node in enumerate(nodes) for value in _operands(node)}
    live = {value for value in graph.inputs if value.const_value is None}
    for at, node in enumerate(nodes):
        if not live.intersection(_operands(node)):
            continue
        if node.op_type in (*_FILTERS, "TopK") or _subgraphs(node):
            return
        live = {value for value in (*live, *node.outputs) if last_use.get(value, -1) > at}
        if len(live) == 1:
            yield from live


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def _operands(node: ir.Node) -> list[ir.Value]:
    inner = (each for part in _subgraphs(node) for each in part.all_nodes())
    return [value for each in (node, *inner) for value in each.inputs if value]


def _ancestors(values: Iterable[ir.Value | None], by_shape: bool = True) -> set[ir.Node]:
    """Unless `by_shape`, a tensor of which only the shape is read does not count."""
    found, waiting = set[ir.Node](), list(values)
    while waiting:
        node = value.producer() if (value := waiting.pop()) else None
        if node and node not in found and (by_shape or node.op_type not in ("Shape", "Size")):
            found.add(node)
            waiting += _operands(node)
    return found


def _number(value: ir.Value | None) -> float | None:
    """Of a constant, which an exporter may have reshaped."""
    while value and (node := value.producer()) and node.op_type in _RESHAPERS:
        value = node.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _iou(node: ir.Node) -> float | None:
    iou = _number(node.inputs[3]) if len(node.inputs) > 3 else 0
    return None if iou is None else round(iou, 6)


def _append(graph: ir.Graph, operator: str, *values: ir.Value, **attributes: list[int] | int) -> ir.Value:
    graph.append(node := ir.node(operator, values, attributes))
    node.outputs[0].name = f"{values[0].name}/{operator}/{len(graph)}"
    return node.outputs[0]


def _uncut(path: Path, why: str) -> BadInput:
    return BadInput(
        f"{path} has NMS inside, and wtk cannot cut the graph before it: {why}. Export it without NMS."
    )
