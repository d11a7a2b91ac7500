"""`toolkit.frames`: a video's frames, from a file or a URL."""

import heapq
import math
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.images.admission import MAX_PIXELS
from toolkit.package.devices import check_decode, split_device
from toolkit.package.literals import Decode
from toolkit.runtime.frame import Frame, Frames
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.pixels import Pixels, upright
from toolkit.runtime.video import opening, pictures
from toolkit.runtime.video.on_gpu import VideoDecoder, gpu_decoder, is_likely
from toolkit.runtime.video.opening import (
    VideoSource,
    import_av,
    is_camera,
    is_live,
    lost,
    name_of,
    open_video,
)
from toolkit.runtime.video.packets import Packets

_Stamped = tuple[Pixels, int | None]


def frames(source: VideoSource, *, decode: Decode = "auto", device: str = "cuda") -> Frames:
    """Yield a video's frames as a player shows them, each with its `index` and `time`.

    decode: "gpu", "cpu" or "auto", which warns if a GPU is there and cannot decode this video.
    device: which GPU decodes, such as "cuda:1". It must be the detector's.
    """
    check_decode(decode)
    kind, gpu = split_device("device", device)
    if kind == "cpu" and decode == "gpu":
        raise BadInput('decode is "gpu", and device is "cpu". Drop one.')
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"Unsupported video type: {type(source).__name__}. Pass a path or a URL.")
    if decode == "gpu" or (decode == "auto" and gpu is not None):
        cuda.require_gpu("Decoding video on the gpu", gpu or cuda.FIRST_GPU)
    opened = _frames(source, "cpu" if kind == "cpu" else decode, gpu or cuda.FIRST_GPU)
    packets = next(opened)  # a bad source is refused now, and not at the first frame
    return Frames(opened, lambda: packets.lost, is_live(source))


def _frames(source: VideoSource, decode: Decode, gpu: int) -> Generator[Any, None, None]:
    with open_video(source) as stream:
        timeout_s = opening.TIMEOUT_S if is_camera(source, stream) else math.inf
        yield (packets := Packets(stream, name_of(source), is_live(source), timeout_s))
        yield from frames_of(stream, packets, source, decode, gpu)
        if is_camera(source, stream):
            raise lost(source, "it ended")


def frames_of(
    stream: Any, packets: Packets, source: VideoSource, decode: Decode, gpu: int
) -> Generator[Frame, None, None]:
    name = name_of(source)
    # Frame threads hold back a frame for each, which a live source cannot afford. And for the GPU,
    # the CPU decodes only the first frame.
    is_for_gpu = decode != "cpu" and cuda.probe(gpu)[0] and is_likely(stream)
    stream.thread_type = "SLICE" if is_live(source) or is_for_gpu else "AUTO"
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # a later frame may be larger
    stamps: list[int] = []
    is_avi = stream.container.format.name == "avi"
    remaining, read, decoded = _noting_order(packets, stamps) if is_avi else iter(packets), [], []
    # Only a decoded frame tells the colours and the rotation.
    for packet in remaining:
        read.append(packet)
        if decoded := _decoded(stream, packet, packets):
            break
    if not decoded:
        raise BadInput(f"{name} has no frame that can be decoded. Replace it.")
    first, count = decoded[0], 0
    stamped: Generator[_Stamped, None, None]
    if decoder := gpu_decoder(stream, first, name, is_live(source), decode, gpu):
        stamped = _on_gpu(decoder, chain(read, remaining), name)
    else:
        rest = (frame for packet in remaining for frame in _decoded(stream, packet, packets))
        stamped = pictures.as_rgb(stream, chain(decoded, rest))
    orientation = pictures.orientation(first)
    with closing(stamped):
        ordered = ((pixels, heapq.heappop(stamps) if stamps else stamp) for pixels, stamp in stamped)
        for count, (pixels, time) in enumerate(pictures.timed(stream, ordered), 1):
            yield Frame(upright(pixels, orientation), count - 1, time)
    packets.close_accounts(count, first.interlaced_frame)


def _noting_order(packets: Iterable[Any], stamps: list[int]) -> Iterator[Any]:
    """AVI has times only in the order of decoding. Frames take them in the order of display."""
    for packet in packets:
        if packet.size and packet.dts is not None:
            heapq.heappush(stamps, packet.dts)
        yield packet


def _decoded(stream: Any, packet: Any, packets: Packets) -> list[Any]:
    av = import_av()
    try:
        return stream.decode(packet)
    except av.FFmpegError:
        packets.refused()
        return []


def _on_gpu(decoder: VideoDecoder, packets: Iterator[Any], name: str) -> Generator[_Stamped, None, None]:
    with closing(decoder):
        try:
            yield from decoder.decode(packets)
        except (Unavailable, cuda.CudaError) as error:
            raise BadInput(
                f"{name} cannot be read on the GPU ({summarise(error)}). Decode on the cpu."
            ) from error
