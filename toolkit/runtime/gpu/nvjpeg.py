"""nvJPEG's objects, as jpeg_decoders.c uses them."""

import ctypes
import functools
from array import array

from toolkit.errors import Unavailable
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import address_of, driver

# From nvjpeg.h. The A100, the H100 and later data centre GPUs have the hardware; any other runs kernels.
BACKENDS = _HARDWARE, _KERNELS = 3, 2
_SMOOTH_CHROMA, _INTERLEAVED_RGB = 1 << 5, 5
_PADDING = 1 << 20  # of its buffers. Enlarging one makes the whole device wait.
_STEPS = "JpegStreamParse", "DecodeJpegHost", "DecodeJpegTransferToDevice", "DecodeJpegDevice"


@functools.cache
def library() -> ctypes.CDLL:
    for path in cuda.preload("nvjpeg"):
        return ctypes.CDLL(path)
    raise Unavailable("nvJPEG is not installed. Install it: pip install 'wtk[gpu-decode]'")


def _call(name: str, *arguments: int) -> None:
    if status := getattr(library(), f"nvjpeg{name}")(*map(ctypes.c_uint64, arguments)):
        raise cuda.CudaError(f"nvjpeg{name} failed with status {status}")


def _create(owner: cuda.Stream, name: str, destroy: str, *arguments: int) -> int:
    made = ctypes.c_uint64()
    _call(name, *arguments, ctypes.addressof(made))
    owner.on_close(functools.partial(getattr(library(), f"nvjpeg{destroy}"), made))
    return made.value


def open_library(owner: cuda.Stream) -> tuple[int, int, int]:
    """What every thread shares: the handle, the decoder and its options."""
    with owner:
        try:
            backend, handle = BACKENDS[0], _create_handle(owner, BACKENDS[0])
        except cuda.CudaError:
            backend, handle = _KERNELS, _create_handle(owner, _KERNELS)
        _call("SetDeviceMemoryPadding", _PADDING, handle)
        _call("SetPinnedMemoryPadding", _PADDING, handle)
        decoder = _create(owner, "DecoderCreate", "DecoderDestroy", handle, backend)
        options = _create(owner, "DecodeParamsCreate", "DecodeParamsDestroy", handle)
        _call("DecodeParamsSetOutputFormat", options, _INTERLEAVED_RGB)
    return handle, decoder, options


def _create_handle(owner: cuda.Stream, backend: int) -> int:
    return _create(owner, "CreateEx", "Destroy", backend, 0, 0, _SMOOTH_CHROMA)


def open_decoder(stream: cuda.Stream, shared: tuple[int, int, int]) -> array:
    """For one thread at a time: a Decoder of jpeg_decoders.c, up to wtk's own functions."""
    handle, decoder, _ = shared
    with stream:
        pinned = _create(stream, "BufferPinnedCreate", "BufferPinnedDestroy", handle, 0)
        device = _create(stream, "BufferDeviceCreate", "BufferDeviceDestroy", handle, 0)
        bitstream = _create(stream, "JpegStreamCreate", "JpegStreamDestroy", handle)
        state = _create(stream, "DecoderStateCreate", "JpegStateDestroy", handle, decoder)
        _call("StateAttachPinnedBuffer", state, pinned)
        _call("StateAttachDeviceBuffer", state, device)
        events = stream.sleeper, stream.event()
    steps = [address_of(getattr(library(), f"nvjpeg{name}")) for name in _STEPS]
    waits = driver("cuEventRecord"), driver("cuEventSynchronize")
    return array("q", [*shared, state, bitstream, stream.handle, *events, *steps, *waits])
