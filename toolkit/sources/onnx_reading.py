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
