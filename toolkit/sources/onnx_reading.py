"""Opening a user's ONNX file."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from toolkit.errors import BadInput, summarise
from toolkit.package.manifest import Quantization
from toolkit.sources.bad_downloads import refuse_impostor

log = logging.getLogger(__name__)


def read_onnx(path: Path) -> ir.Model:
    refuse_impostor(path)
    try:
        model = ir.load(path.resolve(), format="protobuf")
    except Exception as error:
        raise BadInput(
            f"{path} is truncated or is not ONNX ({summarise(error)}). Export or copy it again."
        ) from error
    if not model.graph.outputs:
        raise BadInput(f"{path} holds no ONNX graph. Export or copy it again.")
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and not Path(tensor.path).is_file():
            raise BadInput(
                f"{path} keeps its weights in {tensor.location}, which is missing. Copy that beside it."
            )
    return model


SIZES_INPUT = "orig_target_sizes"  # of RT-DETR, D-FINE and DEIM: each image's width and height


def image_input(model: ir.Model, path: Path, beside: str | None = None) -> ir.Value:
    inputs = [value for value in model.graph.inputs if value.const_value is None]
    if len(images := [value for value in inputs if value.name != beside]) != 1:
        names = ", ".join(str(value.name) for value in inputs)
        remedy = "Export it with the images as its one input."
        if not beside and any(value.name == SIZES_INPUT for value in inputs):
            remedy = f"Pass it to wtk export first, which supplies {SIZES_INPUT}."
        raise BadInput(f"{path} has {len(inputs)} inputs ({names}). {remedy}")
    return images[0]


QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}


def own_quantization(model: ir.Model, path: Path) -> Quantization | None:
    """For a model that has INT8 layers already. Quantized weights alone are only a way to store floats."""
    nodes = [*model.graph.all_nodes(), *(node for each in model.functions.values() for node in each)]
    if not (found := count_quantized(nodes)).layers:
        return None
    quantizers = [node for node in nodes if node.op_type in QUANTIZERS]
    zeros = _constants(value for node in quantizers for value in node.inputs[2:])
    stored = _constants(node.inputs[0] for node in quantizers if node.op_type == "DequantizeLinear")
    kinds = {tensor.dtype.name for tensor in (*zeros, *stored)}
    kinds |= {
        ir.DataType(kind).name for node in quantizers if (kind := node.attributes.get_int("output_dtype"))
    }
    if others := kinds - {"INT8", "UINT8", "INT32", "FLOAT", "FLOAT16"}:
        raise BadInput(f"{path} is quantized to {min(others)}, and wtk takes only INT8. Give the FP32 model.")
    faults = {
        "integer operators": any(re.search("^QLinear|Integer$", node.op_type) for node in nodes),
        "zero points other than 0": any(tensor.numpy().any() for tensor in zeros),
        "biases in INT32": "INT32" in kinds,
    }
    if any(faults.values()):
        log.warning(
            "%s has %s, so TensorRT will likely refuse it. It needs symmetric QDQ with float biases. "
            "wtk makes that from the FP32 model, with --precision int8.",
            path,
            " and ".join(fault for fault, is_present in faults.items() if is_present),
        )
    if any(value.is_graph_output() for node in quantizers for value in node.outputs):
        log.warning("An output of %s is quantized too. Scores that share a scale with pixels are lost.", path)
    return found


def _constants(values: Iterable[ir.Value | None]) -> list[ir.TensorProtocol]:
    tensors = (ir.convenience.get_const_tensor(value) for value in values if value)
    return [tensor for tensor in tensors if tensor is not None]


def count_quantized(nodes: Sequence[ir.Node]) -> Quantization:
    def is_dequantized(value: ir.Value | None) -> bool:
        source = value.producer() if value else None
        if source and source.op_type in ("Identity", "Transpose", "Cast", "Reshape"):
            return is_dequantized(source.inputs[0])
        return source is not None and source.op_type == "DequantizeLinear"

    layers = [node for node in nodes if re.search("Conv|MatMul|Gemm", node.op_type)]
    inside = [
        n for n in layers if re.search("^Q|Integer$", n.op_type) or all(map(is_dequantized, n.inputs[:2]))
    ]
    convolutions, every = (sum("Conv" in node.op_type for node in each) for each in (inside, layers))
    return Quantization(layers=len(inside), convolutions=convolutions, all_convolutions=every)
