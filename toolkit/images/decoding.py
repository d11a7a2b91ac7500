"""Decoding image files and PIL images to upright RGB."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from toolkit.errors import BadInput, summarise

MAX_PIXELS = 170_000_000  # just under the size at which Pillow itself refuses

# Ultralytics replaces Image.open with one that answers a corrupt file by installing a HEIF plugin.
_open = Image.open

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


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


def detached(image: ImageLike) -> ImageLike | BadInput:
    """Safe for another thread. A PIL image reads lazily, from a file that its owner may close or seek."""
    try:
        return read_image(image) if isinstance(image, Image.Image) else image
    except BadInput as error:
        return error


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
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "A PIL image"


@contextmanager
def _opened(image: object) -> Iterator[Image.Image]:
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise BadInput(
            f"Unsupported image type: {type(image).__name__}. Pass a path, a PIL image or a uint8 array."
        )
    try:
        with ExitStack() as stack:
            # Not by its path: Pillow would map an uncompressed TIFF with its turned size, scrambling it.
            is_open = isinstance(image, Image.Image)
            opened = (
                image if is_open else stack.enter_context(_open(stack.enter_context(Path(image).open("rb"))))
            )
            if opened.width * opened.height > MAX_PIXELS:
                raise _too_large(_name(image))
            yield opened
    except BadInput:
        raise
    except FileNotFoundError as error:
        raise BadInput(f"The image {image} does not exist. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise _too_large(_name(image)) from error
    except (OSError, SyntaxError, ValueError, EOFError, ImportError, RuntimeError) as error:
        raise BadInput(
            f"{_name(image)} cannot be read as an image ({summarise(error)}). Replace or remove it."
        ) from error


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
