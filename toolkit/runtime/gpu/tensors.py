"""Other libraries' tensors, by the CUDA array interface or DLPack, without a copy."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.errors import BadInput, summarise
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels
from toolkit.runtime.gpu.resizing import MAX_SIDE

_DEFAULT_STREAM = 1  # as both protocols number it
_CUDA_DEVICES = 2, 13  # DLPack's numbers for device and managed memory


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),  # kind, bits and lanes
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DlTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_tensor(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def images_in(tensor: Any) -> Sequence[Pixels]:
    """Views `[H, W, 3]` of one image, or of each in a batch."""
    try:
        whole = _view(tensor)
    except BadInput:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError, cuda.CudaError) as error:
        raise BadInput(f"A tensor cannot be read ({summarise(error)}). Pass a dense uint8 one.") from error
    shape, batch = whole.shape, [0] * (len(whole.shape) == 4)
    if len(shape) not in (3, 4) or (shape[-3] == 3) == (shape[-1] == 3) or 0 in shape[-3:]:
        raise BadInput(
            f"A tensor has the shape {list(shape)}. Pass [height, width, 3] or [3, height, width], "
            "or a batch of them, with only one of those two ends of size 3."
        )
    if shape[-1] != 3:
        whole = whole.transpose((*batch, *(axis + len(batch) for axis in (1, 2, 0))))
    if isinstance(whole, np.ndarray):
        return list(whole) if batch else [whole]
    if max(shape[-3:]) > MAX_SIDE:
        raise BadInput(f"A tensor on the GPU has a side of over {MAX_SIDE} pixels. Pass it as an array.")
    if not batch:
        return [whole]
    address, (count, *sides), (step, *steps), owner, gpu, stream = whole
    return [
        DevicePixels(address + at * step, tuple(sides), tuple(steps), owner, gpu, stream)
        for at in range(count)
    ]


def _view(tensor: Any) -> Pixels:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        _require_bytes(tensor.dtype == torch.uint8, tensor.dtype)
        if tensor.is_cuda:  # its array interface is slow, and names no stream
            gpu = tensor.get_device()
            stream = torch.cuda.current_stream(gpu).cuda_stream
            return DevicePixels(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor, gpu, stream)
    if hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] not in _CUDA_DEVICES:
        array = np.from_dlpack(tensor)
        _require_bytes(array.dtype == np.uint8, array.dtype)
        return array
    if interface := getattr(tensor, "__cuda_array_interface__", None):
        _require_bytes(interface["typestr"][1:] == "u1", np.dtype(interface["typestr"]))
        address, shape = interface["data"][0], tuple(interface["shape"])
        strides = tuple(interface.get("strides") or _dense(shape))
        stream = interface.get("stream") or _DEFAULT_STREAM
        return DevicePixels(address, shape, strides, tensor, cuda.device_of(address), stream)
    # The capsule is left unconsumed, so that dropping it releases the tensor.
    capsule = tensor.__dlpack__(stream=_DEFAULT_STREAM)
    held = _open_capsule(capsule, b"dltensor").contents
    _require_bytes(held.dtype[:3] == [1, 8, 1], "of another type")
    shape = tuple(held.shape[: held.ndim])
    strides = tuple(held.strides[: held.ndim]) if held.strides else _dense(shape)
    return DevicePixels(
        held.data + held.byte_offset, shape, strides, capsule, held.device[1], _DEFAULT_STREAM
    )


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _require_bytes(are_bytes: bool, kind: object) -> None:
    if not are_bytes:
        raise BadInput(f"A tensor is {kind}. Pass uint8 pixels from 0 to 255; the package normalises them.")
