"""Decoding image files and PIL images to upright RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from toolkit.errors import BadInput, summarise

MAX_PIXELS = 170_000_000  # just under the size at which Pillow itself refuses
_MOST_READ_AHEAD = 64 << 20
CUT_SHORT = "the file is truncated"

# Ultralytics replaces Image.open with one that answers a corrupt file by installing a HEIF plugin.
_open = Image.open


class Encoded(NamedTuple):
    """The content of an image file."""

    name: str
    content: bytes


ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Encoded


def read_image(image: ImageLike) -> np.ndarray:
    """uint8 RGB `[H, W, 3]`, the right way up."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise BadInput(
                f"An image array is {image.dtype} {list(image.shape)}. "
                "Pass uint8 RGB of shape [height, width, 3]."
            )
        return image
    with decoded(image) as rgb:
        return np.asarray(rgb)


@contextmanager
def decoded(image: ImageLike) -> Iterator[Image.Image]:
    with _opened(image) as opened:
        yield _decode(opened, _name(image))


def read_file(path: str | os.PathLike[str]) -> Encoded | str | os.PathLike[str]:
    """In memory. A huge file, a pipe and any failure are left to the decoder."""
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow)
        if (size := os.fstat(file.fileno()).st_size) and size <= _MOST_READ_AHEAD:
            return Encoded(os.fspath(path), file.read(size))
    return path


def orientation(file: Encoded) -> int:
    with _opened(file) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height as `read_image` would give them, without decoding."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow has turned a TIFF's size already, so take the stored one.
        tags = getattr(image, "tag_v2", None)
        width, height = (
            (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]) if tags else image.size
        )
        return (height, width) if turned else (width, height)


def _name(image: object) -> str:
    if isinstance(image, Encoded):
        return image.name
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "A PIL image"


@contextmanager
def _opened(image: object) -> Iterator[Image.Image]:
    if not isinstance(image, str | os.PathLike | Image.Image | Encoded):
        raise BadInput(
            f"Unsupported image type: {type(image).__name__}. Pass a path, bytes, a binary file, "
            "a PIL image, or a uint8 array or tensor."
        )
    try:
        with ExitStack() as stack:
            if isinstance(image, Image.Image):
                opened = image
            else:
                # Not by its path: Pillow would map an uncompressed TIFF with its turned size, scrambling it.
                file: BinaryIO = (
                    io.BytesIO(image.content) if isinstance(image, Encoded) else Path(image).open("rb")  # noqa: SIM115
                )
                opened = stack.enter_context(_open(stack.enter_context(file)))
            if opened.width * opened.height > MAX_PIXELS:
                raise _too_large(_name(image))
            yield opened
    except BadInput:
        raise
    except FileNotFoundError as error:
        raise BadInput(f"The image {image} does not exist. Check the path.") from error
    except UnidentifiedImageError as error:
        raise unreadable(_name(image), "its format is unknown") from error
    except Image.DecompressionBombError as error:
        raise _too_large(_name(image)) from error
    except (OSError, SyntaxError, ValueError, EOFError, ImportError, RuntimeError) as error:
        is_cut = str(error).startswith("image file is truncated")
        raise unreadable(_name(image), CUT_SHORT if is_cut else summarise(error)) from error


def unreadable(name: str, why: str) -> BadInput:
    return BadInput(f"{name} cannot be read as an image ({why}). Replace or remove it.")


def _too_large(name: str) -> BadInput:
    return BadInput(f"{name} has over {MAX_PIXELS // 10**6} million pixels. Scale it down or tile it.")


def _decode(image: Image.Image, name: str) -> Image.Image:
    if not image.width or not image.height:
        raise BadInput(f"{name} is empty. Pass an image with at least one pixel.")
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, leaving a white picture.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise BadInput(f"{name} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
