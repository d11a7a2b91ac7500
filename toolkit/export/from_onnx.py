"""Make a package around an ONNX file that wtk did not export, keeping its inputs and outputs."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.accuracy.reference import REFERENCE, random_inputs, save_reference
from toolkit.errors import BadInput, summarise
from toolkit.export.passes import graphs
from toolkit.export.passes.fp16 import HALF, to_half
from toolkit.package.folder import Package, commit, describe, editing, existing_package
from toolkit.package.literals import Precision
from toolkit.package.manifest import Canvas, Graph, Manifest, Recipe, TensorSpec, Variant
from toolkit.package.precisions import graphs_to_write
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.ort_session import cpu_session
from toolkit.sources.onnx_nms import nms_nodes
from toolkit.sources.onnx_reading import image_input, own_quantization, read_onnx
from toolkit.system import versions
from toolkit.system.files import sha256
from toolkit.system.privacy import shareable

log = logging.getLogger(__name__)


def adopt(path: Path, folder: Path, precisions: Sequence[Precision] = ()) -> Package:
    """The package has the file's own precision, and FP16 too if that is asked for."""
    model = read_onnx(path)
    graphs.strip_notes(model)
    model.metadata_props.update({key: shareable(text) for key, text in model.metadata_props.items()})
    if nms_nodes(model.graph) and trt_library.installed() == ["tensorrt-rtx"]:
        raise BadInput(
            f"{path} has NMS inside, which TensorRT-RTX cannot build. wtk export cuts the graph before it, "
            f"and toolkit.load then runs NMS itself. Run: wtk export {path} -o DIR"
        )
    source = _input(model, path)
    weights = {value.dtype for value in model.graph.initializers.values()}
    quantization = own_quantization(model, path)
    own: Precision = (
        "int8" if quantization else "fp16" if HALF in weights or source.dtype == "float16" else "fp32"
    )
    if own == "fp32" and "int8" in precisions:
        raise BadInput(
            f"INT8 needs calibrating first. Run: wtk export {path} -o DIR --precision int8 --images DIR"
        )
    graphs_to_write(path, precisions, own)
    with editing(folder) as staging:
        before, written = existing_package(folder), {}
        earlier = before.manifest.precisions if before else ()
        wanted: list[Precision] = (
            ["fp32", "fp16"] if own == "fp32" and "fp16" in (*precisions, *earlier) else [own]
        )
        for precision in wanted:
            if precision != own:
                to_half(model)
            target = staging / f"model.{precision}.onnx"
            data = graphs.save(model, target)
            written[precision] = Graph(
                onnx=describe(target), data=data and describe(data), quantization=quantization
            )
        outputs = _run(staging / f"model.{own}.onnx", source, staging / REFERENCE)
        canvas = None
        if source.dtype == "float32" and len(source.shape) == 3 and source.shape[0] == 3:
            canvas = Canvas(height=source.shape[1] or 0, width=source.shape[2] or 0, resize="stretch")
        variant = Variant(
            canvas=canvas,
            input=source,
            outputs=outputs or tuple(_declared(value, model) for value in model.graph.outputs),
            graphs=written,
            reference=describe(staging / REFERENCE) if outputs else None,
            engines=before.manifest.variants[0].engines if before else (),
        )
        manifest = Manifest(
            versions=versions.installed("onnx"),
            recipe=Recipe(model=str(path.resolve()), head="raw"),
            fingerprint=sha256(path),
            head="raw",
            variants=(variant,),
            timing_cache=before.manifest.timing_cache if before else None,
        )
        return commit(folder, manifest, staging)


def _tensor(value: ir.Value) -> TensorSpec:
    shape = tuple(side if isinstance(side, int) else None for side in value.shape or (None, None))
    return TensorSpec(
        name=str(value.name), dtype=np.dtype((value.dtype or ir.DataType.FLOAT).numpy()).name, shape=shape[1:]
    )


def _declared(output: ir.Value, model: ir.Model) -> TensorSpec:
    """An output that could not be seen. Unless it is declared with the batch axis, its shape is unknown."""
    source = model.graph.inputs[0].shape
    has_batch = output.shape and source and output.shape[0] == source[0]
    return _tensor(output) if has_batch else _tensor(output).model_copy(update={"shape": (None,)})


def _input(model: ir.Model, path: Path) -> TensorSpec:
    value = image_input(model, path)
    tensor, shape = _tensor(value), value.shape
    if not shape or isinstance(shape[0], int) or None in tensor.shape:
        raise BadInput(
            f"The input {tensor.name!r} of {path} has shape {shape}, and wtk needs a dynamic batch axis "
            "with all others fixed. wtk export can often fix that, from this file or the model."
        )
    return tensor


def _run(model: Path, source: TensorSpec, reference: Path) -> tuple[TensorSpec, ...]:
    """The outputs as ONNX Runtime finds them, saved as the reference for checking engines."""
    inputs = random_inputs(source, 3)
    try:
        session = cpu_session(model)
        arrays = session.run(None, {source.name: inputs})
    except Exception as error:
        log.warning(
            "ONNX Runtime cannot run the graph at batch 3 (%s), so nothing can check it.", summarise(error)
        )
        return ()
    if any(np.shape(array)[:1] != (3,) for array in arrays):
        log.warning("An output has no batch axis, so wtk can build this graph but cannot run or check it.")
        return ()
    save_reference(reference, inputs, arrays)
    named = zip(session.get_outputs(), arrays, strict=True)
    return tuple(
        TensorSpec(name=out.name, dtype=array.dtype.name, shape=array.shape[1:]) for out, array in named
    )
