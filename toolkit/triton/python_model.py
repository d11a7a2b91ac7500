"""A model for Triton's Python backend, around `toolkit.load`. `wtk triton` copies this file as model.py."""

import json
import math
import os
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any

# Triton starts Python in isolated mode, which ignores this.
sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))

import numpy as np  # noqa: E402
import triton_python_backend_utils as triton  # noqa: E402

import toolkit  # noqa: E402

_MOST_MASK_BYTES = 1 << 30  # of one response


def _report_unraisable(error: Any) -> None:
    """Triton misnames each DLPack capsule that it takes. NumPy's complaints take longer than inference."""
    if "PyCapsule_GetPointer called with incorrect name" not in str(error.exc_value):
        sys.__unraisablehook__(error)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        sys.unraisablehook = _report_unraisable
        if arguments["model_instance_kind"] == "GPU":
            # wtk uses the first visible GPU, and each instance is a process of its own.
            index, visible = arguments["model_instance_device_id"], os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index
        parameters = json.loads(arguments["model_config"])["parameters"]
        loading, self._options = (json.loads(parameters[key]["string_value"]) for key in ("load", "submit"))
        self._detector = toolkit.load(Path(__file__).parent / "package", **loading)

    def execute(self, requests: list[Any]) -> list[Any]:
        futures = list(map(self._submit, requests))
        return list(map(_response, requests, futures))

    def _submit(self, request: Any) -> Future:
        # Through DLPack: with NumPy 2, as_numpy() gives wrong values in a server that was built for NumPy 1.
        tensors = {tensor.name(): tensor for tensor in request.inputs()}
        try:
            count, size = tensors["image"].shape()
            if count != 1 or not size:
                raise toolkit.BadInput("Send one image file in a request, as UINT8 of shape [1, its bytes].")
            threshold = float(np.from_dlpack(tensors["threshold"]).flat[0]) if "threshold" in tensors else 0.5
            return self._detector.submit(
                np.from_dlpack(tensors["image"]).tobytes(), threshold, **self._options
            )
        except toolkit.WtkError as error:
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def finalize(self) -> None:
        self._detector.close()


def _response(request: Any, future: Future) -> Any:
    if error := future.exception():
        return _refusal(error)
    found = future.result()
    columns = found if isinstance(found, dict) else vars(found)
    # Only what is asked for, since masks are large.
    wanted = {name: columns[name] for name in request.requested_output_names()}
    if math.prod(getattr(wanted.get("masks"), "shape", ())) > _MOST_MASK_BYTES:
        cause = "{} masks of {}x{} pixels take over 1 GiB".format(*wanted["masks"].shape)
        return _refusal(toolkit.BadInput(f"{cause}. Raise the threshold, or send a smaller image."))
    return triton.InferenceResponse([_tensor(name, np.asarray(each)[None]) for name, each in wanted.items()])


def _refusal(error: BaseException) -> Any:
    codes = triton.TritonError
    code = codes.INVALID_ARG if isinstance(error, toolkit.BadInput) else codes.INTERNAL
    return triton.InferenceResponse(error=triton.TritonError(str(error), code))


def _tensor(name: str, array: np.ndarray) -> Any:
    """DLPack cannot carry an empty array, and the other way cannot carry a full one of NumPy 2."""
    return (
        triton.Tensor.from_dlpack(name, np.ascontiguousarray(array))
        if array.size
        else triton.Tensor(name, array)
    )
