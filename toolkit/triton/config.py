"""config.pbtxt. Triton's schema ships only with its client, so the text is written here."""

import json
from collections.abc import Iterator, Mapping

from toolkit.errors import BadInput
from toolkit.images.tiling import tile_options
from toolkit.package.client_facts import KEY, client_facts
from toolkit.package.literals import Size
from toolkit.package.manifest import Manifest, TensorSpec, Variant
from toolkit.runtime.tasks import task_of
from toolkit.triton.serving import Serving

LABELS = "labels.txt"
# Triton hands a Python model its next requests only once it has answered the last, so decoding overlaps
# inference only among those that come together.
_BATCHES_A_TURN = 8

_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bool": "BOOL"} | {
    f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class _Enum(str):
    """Written without quotes."""


def render(
    name: str, manifest: Manifest, variant: Variant, serving: Serving, models: Mapping[str, Size]
) -> str:
    """For Triton's own backends. `models` has the name of each input size's model, if there are several."""
    batching, source = serving.batching, variant.input
    instance, blank = (
        _instance(serving),
        {"data_type": _type(source), "dims": source.shape or (1,), "zero_data": True},
    )
    facts = client_facts(
        variant.canvas,
        manifest.head,
        manifest.nms_iou,
        manifest.agnostic,
        manifest.max_detections,
        manifest.labels,
    )
    parameters = {KEY: json.dumps(facts | ({"models": models} if models else {}))}
    config: dict[str, object] = {
        "name": name,
        "platform": "tensorrt_plan" if serving.engine else "onnxruntime_onnx",
        "max_batch_size": batching.max_batch,
        "input": [_tensor(source)],
        "output": [_tensor(output) | _names(output, manifest) for output in variant.outputs],
        "instance_group": [instance],
        "dynamic_batching": {
            "preferred_batch_size": (batching.preferred,) if batching.preferred else (),
            "max_queue_delay_microseconds": batching.delay_us,
        },
    }
    if serving.engine:
        # Triton refuses a profile that starts above max_batch_size, and uses only the first unless told.
        profiles = enumerate(serving.engine.profiles)
        instance["profile"] = tuple(str(index) for index, each in profiles if each.min <= batching.max_batch)
        # Each profile gets a context, which would otherwise have the largest profile's scratch memory.
        parameters["execution_context_allocation_strategy"] = "ON_PROFILE_CHANGE"
    if serving.graphs:
        shapes = _map({source.name: {"dim": source.shape}})
        graphs = [{"batch_size": size, "input": shapes} for size in serving.graphs]
        config["optimization"] = {"cuda": {"graphs": True, "graph_spec": graphs}}
    config["model_warmup"] = [
        {"name": f"batch {size}", "batch_size": size, "count": 3, "inputs": _map({source.name: blank})}
        for size in range(1, batching.max_batch + 1)
    ]
    return _text(config, parameters)


def render_python(name: str, manifest: Manifest, serving: Serving) -> str:
    """For the model around `toolkit.load`."""
    image = {"name": "image", "data_type": _Enum("TYPE_UINT8"), "dims": (-1,), "allow_ragged_batch": True}
    threshold = {"name": "threshold", "data_type": _Enum("TYPE_FP32"), "dims": (1,), "optional": True}
    outputs = list(map(_tensor, task_of(manifest.head).served(manifest)))
    arguments = {"backend": serving.backend, "precision": serving.precision, "device": serving.device}
    taken = _BATCHES_A_TURN * serving.batching.max_batch
    config = {
        "name": name,
        "backend": "python",
        "max_batch_size": taken,
        "input": [image, threshold],
        "output": outputs,
        "instance_group": [_instance(serving)],
        "dynamic_batching": {"max_queue_delay_microseconds": 0},
    }
    loading = arguments | {"max_batch": serving.batching.max_batch, "max_queue": taken}
    parameters = {KEY: {"labels": manifest.labels}, "load": loading, "submit": tile_options(serving.tiling)}
    return _text(config, {key: json.dumps(value) for key, value in parameters.items()})


def _instance(serving: Serving) -> dict[str, object]:
    kind = _Enum("KIND_GPU" if serving.device == "cuda" else "KIND_CPU")
    return {"count": serving.instances, "kind": kind, "gpus": () if serving.gpu is None else (serving.gpu,)}


def _text(config: Mapping[str, object], parameters: Mapping[str, str]) -> str:
    stated = _map({key: {"string_value": value} for key, value in parameters.items()})
    return "\n".join(["# Written by wtk triton", *_lines({**config, "parameters": stated}), ""])


def _type(tensor: TensorSpec) -> _Enum:
    if tensor.dtype not in _TYPES:
        raise BadInput(
            f"Triton has no type for {tensor.name!r}, which is {tensor.dtype}. Cast it in the model."
        )
    return _Enum(f"TYPE_{_TYPES[tensor.dtype]}")


def _tensor(tensor: TensorSpec) -> dict[str, object]:
    dims = tuple(-1 if side is None else side for side in tensor.shape)
    # Triton's API has no tensor that is one number an image.
    shape = {"dims": dims} if dims else {"dims": (1,), "reshape": {}}
    return {"name": tensor.name, "data_type": _type(tensor), **shape}


def _names(output: TensorSpec, manifest: Manifest) -> dict[str, str]:
    named = (
        output.name == "labels"
        if task_of(manifest.head).has_boxes
        else output.shape == (len(manifest.labels),)
    )
    return {"label_filename": LABELS} if named and manifest.labels else {}


def _map(entries: Mapping[str, object]) -> list[dict[str, object]]:
    return [{"key": key, "value": value} for key, value in entries.items()]


def _lines(message: Mapping[str, object]) -> Iterator[str]:
    """A list is repeated messages, and a tuple repeated values. A message that fits a line gets one."""
    for field, value in message.items():
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, Mapping):
                yield from [f"{field}: {_value(each)}"] * (each != ())
            elif len(line := " ".join(part.strip() for part in _lines(each))) < 90:
                yield f"{field} {{ {line} }}"
            else:
                yield from (f"{field} {{", *(f"  {line}" for line in _lines(each)), "}")


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str) and not isinstance(value, _Enum):
        quoted = value.replace("\\", "\\\\").replace('"', '\\"').encode()
        return '"' + "".join(chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in quoted) + '"'
    return str(value).lower() if isinstance(value, bool) else str(value)
