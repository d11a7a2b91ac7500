"""`Frame`: every kind of input, in one form."""

import os
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import Image

from toolkit.errors import BadInput
from toolkit.images.admission import UNSHARED, Admission
from toolkit.images.decoding import Encoded, read_image
from toolkit.runtime.gpu.memory import shared_pool
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, flipped, on_host, snapshot
from toolkit.runtime.gpu.tensors import images_in, is_tensor

MAX_BYTES = 1 << 30  # of a file object
_BYTES, _PATHS = (bytes, bytearray, memoryview), (str, PurePath, os.PathLike)  # the quick tests first


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One picture: a file, or RGB pixels in the host's memory or the GPU's."""

    content: Pixels | Encoded | str | os.PathLike[str]
    index: int | None = None  # in its video, from 0
    time: float | None = None  # in seconds, from its video's first frame
    source: Hashable = None  # from `watch`: its source's key or index
    received: float | None = None  # from `watch`: when it arrived, as `time.time` gives it

    def array(self) -> np.ndarray:
        """uint8 RGB `[height, width, 3]` in the host's memory."""
        content = self.content
        return np.ascontiguousarray(
            on_host(content) if isinstance(content, DevicePixels) else read_image(content)
        )

    def __repr__(self) -> str:
        return f"<Frame {self.index} at {self.time} s>"


class Frames(Iterator[Frame]):
    """A video's frames. Once a stream has them, any other reader would take some away from it."""

    def __init__(
        self, frames: Generator[Frame, None, None], count_lost: Callable[[], int], is_live: bool
    ) -> None:
        self._frames, self._count_lost, self._is_streamed = frames, count_lost, False
        self.is_live = is_live

    @property
    def lost(self) -> int:
        """How many frames were skipped as damaged. It is known once the video has ended."""
        return self._count_lost()

    def __next__(self) -> Frame:
        if self._is_streamed:
            raise BadInput(
                "These frames were given to stream, and each can be read only once. "
                "For frames beside their results, use detector.watch."
            )
        return next(self._frames)

    def for_stream(self) -> Iterator[Frame]:
        self._is_streamed = True
        return self._frames

    def close(self) -> None:
        """Close the file or the connection. Dropping the last reference does the same."""
        self._frames.close()


class _DlPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


_File = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
AnyImage = Frame | _File | Image.Image | np.ndarray | _DlPack | _CudaArray


def is_one(images: object) -> bool:
    """Whether this is one input, though it may be iterable. A tensor may hold several images."""
    # A file has lines to iterate over. A camera may have a `read` too.
    is_content = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "readline")
    return is_content or not isinstance(images, Iterable) or is_tensor(images)


def as_frames(
    inputs: Iterable[Any], bgr: bool, is_held: bool, admission: Admission = UNSHARED
) -> Iterator[Frame | BadInput]:
    """Frames that another thread may read later, or why an input is none.

    Unless the caller's inputs are held in a list, their memory may be used again for the next one.
    """
    for item in inputs:
        try:
            if not is_held and isinstance(item, Frame) and isinstance(item.content, np.ndarray | Image.Image):
                item = replace(item, content=item.content.copy())
            if not isinstance(item, np.ndarray) and (frame := _file(item, admission)):
                yield frame
                continue
            images = [item] if isinstance(item, np.ndarray) else images_in(item)
            if bgr:
                images = [flipped(read_image(each) if each is item else each, 2) for each in images]
        except BadInput as error:
            yield error
            continue
        for pixels in images:
            if not is_held and isinstance(pixels, np.ndarray):
                pixels = pixels.copy("K")
            elif not is_held and isinstance(pixels, DevicePixels):
                pool = shared_pool(pixels.gpu)  # held until the next, so that its memory is used again
                pixels = snapshot(pixels, pool)
            yield Frame(pixels)


def _file(item: Any, admission: Admission) -> Frame | None:
    """None for a tensor."""
    if isinstance(item, Frame):
        return item
    if isinstance(item, _BYTES):
        return Frame(encoded(item))
    if isinstance(item, _PATHS):
        return Frame(item)
    if hasattr(item, "read"):
        return Frame(_read(item))
    # A PIL image reads lazily, from a file that its owner may close or seek.
    return None if is_tensor(item) else Frame(read_image(item, admission))


def encoded(content: bytes | bytearray | memoryview) -> Encoded:
    return Encoded(f"A file of {len(content):,} bytes", bytes(content))


def _read(file: Any) -> Encoded:
    name = file.name if isinstance(getattr(file, "name", None), str) else "A file object"
    parts, size = [], 0
    try:
        # A socket or a pipe gives less than it is asked for.
        while size <= MAX_BYTES and isinstance(part := file.read(1 << 20), bytes) and part:
            parts.append(part)
            size += len(part)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(
            f"{name} cannot be read ({error}). Pass a file that is open in binary mode."
        ) from error
    if size > MAX_BYTES:
        raise BadInput(f"{name} has over {MAX_BYTES >> 30} GB. Pass one image; toolkit.frames reads video.")
    if not size:
        raise BadInput(f"{name} gave no bytes. Open it in binary mode, or seek to its start.")
    return Encoded(name, b"".join(parts))
