"""Export at one input size: capture, fold, prove and convert."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir

from toolkit.accuracy.reference import REFERENCE
from toolkit.errors import CheckFailed, summarise
from toolkit.export import batch_check, capture
from toolkit.export.attempts import proven_graph
from toolkit.export.batch_check import SourceOutputs
from toolkit.export.engine_reference import run_photographs, write_reference, yardstick
from toolkit.export.fp16_emulation import first_divergence, run_half
from toolkit.export.int8.calibration import Split
from toolkit.export.int8.run import write_int8
from toolkit.export.passes import graphs
from toolkit.export.passes.fp16 import to_half
from toolkit.export.passes.fp16_ranges import out_of_range
from toolkit.export.passes.sessions import session_of
from toolkit.images.finding import ImageSource
from toolkit.package.client_facts import KEY, client_facts
from toolkit.package.folder import describe
from toolkit.package.literals import Precision
from toolkit.package.manifest import Graph, TensorSpec, Variant
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)

RANGE_IMAGES = 16


def export_variant(
    alone: SourceOutputs,
    precisions: Sequence[Precision],
    images: ImageSource,
    staging: Path,
    progress: Progress,
    split: Split | None,
) -> tuple[Variant, str | None]:
    """Its files go into `staging`, named as those of a package's first size.

    With `split` it tries INT8 too. If that fails, the cause is returned and the other precisions stay.
    """
    captured = proven_graph(alone, staging, progress)
    model, program, agreement = captured.model, captured.program, alone.agreement(captured.outputs)
    assembly, reading, own = alone.assembly, alone.assembly.reading, alone.assembly.precision
    if captured.is_inexact and not assembly.quantization:  # there, rounding moves values by whole steps
        log.warning(
            "The graph's values differ from PyTorch's by more than rounding usually does, but its detections "
            "match and its batch axis holds. Check it on more images with wtk compare."
        )
    if agreement.contradicts(own, reading.head):
        raise CheckFailed(
            f"The graph disagrees with the model ({agreement}). --verbose shows the exporter's output."
        )
    facts = client_facts(
        assembly.canvas,
        reading.head,
        reading.nms_iou,
        reading.agnostic,
        assembly.max_detections,
        assembly.labels,
    )
    graphs.strip_notes(model)
    model.metadata_props[KEY] = json.dumps(facts)
    progress(f"writing {own}")
    full = _write(model, path := staging / f"model.{own}.onnx")
    written = {
        own: full.model_copy(update={"matched": agreement.matched, "quantization": assembly.quantization})
    }
    kept: tuple[str, ...] = ()
    # Rewriting and loading graphs takes one core, so the model runs on the others meanwhile.
    with ThreadPoolExecutor(1) as beside:
        photographs = beside.submit(run_photographs, alone, images, path)
        if "fp16" in precisions or split:
            progress("measuring activation ranges")
            inputs = batch_check.check_inputs(assembly, images, 1, RANGE_IMAGES)
            kept = out_of_range(model, (single[None] for single in inputs), staging)
        if "fp16" in precisions:
            written["fp16"] = _write_half(model, kept, alone, staging, progress)
    refusal = None
    if split:
        try:
            written["int8"] = write_int8(path, kept, alone, split, progress)
        except CheckFailed as error:
            refusal = str(error)
    int8 = staging / written["int8"].onnx.file if "int8" in written else None
    write_reference(staging / REFERENCE, *photographs.result(), int8)
    decoder = assembly.pipeline.decoder
    variant = Variant(
        canvas=alone.assembly.canvas,
        input=TensorSpec(name=capture.INPUT, dtype=alone.inputs.dtype.name, shape=alone.inputs.shape[1:]),
        outputs=alone.specs,
        is_cut=bool(decoder and decoder.rows < decoder.count),
        fixed_batch=captured.fixed_batch,
        decoded_from=alone.dense_specs,
        graphs={precision: graph for precision, graph in written.items() if precision in precisions},
        torch=describe(program.replace(staging / program.name)) if program else None,
        reference=describe(staging / REFERENCE),
    )
    return variant, refusal


def _write(model: ir.Model, path: Path) -> Graph:
    data = graphs.save(model, path)
    return Graph(onnx=describe(path), data=describe(data) if data else None)


def _write_half(
    model: ir.Model, kept: tuple[str, ...], alone: SourceOutputs, staging: Path, progress: Progress
) -> Graph:
    progress("writing and checking fp16")
    to_half(model, kept)
    path = staging / "model.fp16.onnx"
    graph = _write(model, path)
    try:
        session_of(path)
        outputs = run_half(path, alone.inputs, staging)
    except Exception as error:
        raise CheckFailed(
            f"The fp16 graph does not run ({summarise(error)}). Export with --precision fp32."
        ) from error
    agreement = alone.agreement(outputs)
    # Reruns take time, so they are made only where there is something to explain.
    if agreement.contradicts("fp16"):
        steady = yardstick(alone, staging / "model.fp32.onnx").agreement(alone.results(outputs))
        agreement = steady if steady.total else agreement
    if agreement.contradicts("fp16"):
        progress("finding where fp16 diverges")
        where = first_divergence(staging / "model.fp32.onnx", path, alone.inputs, staging)
        raise CheckFailed(
            f"The fp16 graph disagrees with the model ({agreement}). {where} Export with --precision fp32."
        )
    return graph.model_copy(update={"matched": agreement.matched, "kept_fp32": kept})
