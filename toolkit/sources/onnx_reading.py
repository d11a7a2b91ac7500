"""Opening a user's ONNX file."""

from pathlib import Path

import onnx_ir as ir

from toolkit.errors import BadInput, summarise
from toolkit.sources.bad_downloads import refuse_impostor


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


def image_input(model: ir.Model, path: Path) -> ir.Value:
    inputs = [value for value in model.graph.inputs if value.const_value is None]
    if len(inputs) != 1:
        names = ", ".join(str(value.name) for value in inputs)
        raise BadInput(
            f"{path} has {len(inputs)} inputs ({names}). Export it with the images as its one input."
        )
    return inputs[0]
