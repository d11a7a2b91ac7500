"""`toolkit.frames`: a video's frames, from a file or a URL."""

import logging
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.images.decoding import MAX_PIXELS
from toolkit.package.literals import Decode
from toolkit.runtime.choice import check_decode
from toolkit.runtime.frame import Frame, Frames
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.nvdec import VideoDecoder
from toolkit.runtime.gpu.pixels import Pixels, upright

log = logging.getLogger(__name__)

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv", ".wmv"}
SUFFIXES |= {".h264", ".264", ".h265", ".hevc", ".3gp"}
TIMEOUT_S = 30  # for a URL that gives nothing
# EXIF's, by the signs of the display matrix's top left four.
_ORIENTATIONS = {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5}
_ORIENTATIONS |= {(0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8}

Source = str | os.PathLike[str]


def is_url(source: Source) -> bool:
    return isinstance(source, str) and "://" in source


def is_live(source: Source) -> bool:
    """Whether it may give frames only as they happen, and cannot be opened twice."""
    return is_url(source) or Path(source).is_fifo()


def name_of(source: Source) -> str:
    """Without a camera's password or a link's token."""
    if not is_url(source):
        return os.fspath(source)
    scheme, _, rest = str(source).partition("://")
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise Unavailable("Video needs PyAV. Install it: pip install 'wtk[video]'") from error
    return av


def frames(source: Source, *, decode: Decode = "auto") -> Frames:
    """Yield a video's frames, upright, each with its `index` and `time`.

    decode: "gpu", "cpu" or "auto", which warns if a GPU is there and cannot decode this video.
    """
    check_decode(decode)
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"Unsupported video type: {type(source).__name__}. Pass a path or a URL.")
    if decode == "gpu":
        cuda.require_gpu("Decoding video on the gpu")
    opened = _frames(source, decode)
    next(opened)  # a bad source is refused now, and not at the first frame
    return Frames(opened)


@contextmanager
def open_video(source: Source) -> Iterator[Any]:
    """Its video stream. FFmpeg's errors inside the block become `BadInput`."""
    av, name = import_av(), name_of(source)
    if not is_url(source) and not Path(source).exists():
        raise BadInput(f"The video {name} does not exist. Check the path.")
    try:
        # Absolute, or FFmpeg takes what comes before a colon for a protocol.
        where, timeout = (source, TIMEOUT_S) if is_url(source) else (str(Path(source).absolute()), None)
        with av.open(where, timeout=timeout, metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise BadInput(f"{name} holds no video that can be decoded. Give a video file.")
            if stream.width * stream.height > MAX_PIXELS:
                raise BadInput(
                    f"{name} has over {MAX_PIXELS // 10**6} million pixels a frame. Scale it down."
                )
            yield stream
    except av.FFmpegError as error:
        remedy = "Check the address and the connection" if is_url(source) else "Replace it, or save it anew"
        raise BadInput(f"{name} cannot be read as a video ({error.strerror}). {remedy}.") from None


def _frames(source: Source, decode: Decode) -> Generator[Any, None, None]:
    name = name_of(source)
    with open_video(source) as stream:
        yield None
        # Frame threads hold back a frame for each, which a live source cannot afford.
        stream.thread_type = "SLICE" if is_live(source) else "AUTO"
        packets, read, decoded = _whole_packets(stream, name), [], []
        # Only a decoded frame tells the colours and the rotation.
        for packet in packets:
            read.append(packet)
            if decoded := stream.decode(packet):
                break
        if not decoded:
            raise BadInput(f"{name} has no frame that can be decoded. Replace it.")
        first = decoded[0]
        if decoder := _gpu_decoder(stream, first, decode, source):
            timed = _on_gpu(decoder, chain(read, packets), name)
        else:
            rest = (frame for packet in packets for frame in stream.decode(packet))
            timed = ((frame.to_ndarray(format="rgb24"), frame.pts) for frame in chain(decoded, rest))
        orientation, rate = _orientation(first), stream.guessed_rate or 25
        with closing(timed):
            for index, (pixels, stamp) in enumerate(timed):
                time = index / rate if None in (stamp, first.pts) else (stamp - first.pts) * stream.time_base
                yield Frame(upright(pixels, orientation), index, float(time))


def _orientation(frame: Any) -> int:
    if (stated := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    corner = np.frombuffer(bytes(stated), np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS.get(tuple(np.sign(corner).tolist()), 1)


def _whole_packets(stream: Any, name: str) -> Iterator[Any]:
    """FFmpeg ends a file that is cut short as it ends a whole one. The last packet, an empty one, flushes."""
    container, count, reach_s, is_cut = stream.container, 0, 0.0, False
    is_mp4, is_matroska = (kind in container.format.name for kind in ("mp4", "matroska"))
    # Matroska states only the length of its longest stream.
    for packet in container.demux() if is_matroska else container.demux(stream):
        if packet.pts is not None and is_matroska:
            reach_s = max(reach_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        if packet.is_corrupt and (is_mp4 or count < stream.frames):
            is_cut = True
        else:
            count += bool(packet.size)
            yield packet
    if is_matroska:
        is_cut = reach_s + max(0.5, 2 / (stream.average_rate or 1)) < (container.duration or 0) / 1e6
    # Other containers count frames that they do not store.
    if is_cut or (is_mp4 and count < stream.frames and _ends_early(stream, count)):
        stated = f" of its {stream.frames:,}" * (stream.frames > count)
        raise BadInput(f"{name} is cut short, after {count:,}{stated} frames. Replace it.")


def _ends_early(stream: Any, count: int) -> bool:
    """An edit list leaves frames out too, and shortens the duration to match."""
    return bool(count + 1 < (stream.duration or 0) * stream.time_base * (stream.average_rate or 0))


def _gpu_decoder(stream: Any, first: Any, decode: Decode, source: Source) -> VideoDecoder | None:
    if decode == "cpu" or cuda.probe()[0] is None:
        return None
    try:
        return VideoDecoder(stream, first, is_live(source))
    except (Unavailable, cuda.CudaError) as error:
        name = name_of(source)
        if decode == "gpu":
            raise Unavailable(f"{name} cannot be decoded on the GPU: {error}. Decode on the cpu.") from error
        log.warning("%s is decoded on the CPU: %s.", name, error)
        return None


def _on_gpu(
    decoder: VideoDecoder, packets: Iterator[Any], name: str
) -> Generator[tuple[Pixels, Any], None, None]:
    with closing(decoder):
        try:
            yield from decoder.decode(packets)
        except decoder.failures as error:
            raise BadInput(
                f"{name} cannot be read on the GPU ({summarise(error)}). Decode on the cpu."
            ) from error
