"""Decoding image files and PIL images to upright RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from toolkit.errors import BadInput, summarise
from toolkit.images import depth
from toolkit.images.admission import UNSHARED, Admission, check_size, too_large

# Pillow knows many more, and reads some of them by starting other programs.
FORMATS = "JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF"
_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF, GIF and PNM"
_TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF's number
_MOST_READ_AHEAD = 64 << 20
_STRIP_PIXELS = 4 << 20
CUT_SHORT = "the file is truncated"

# Ultralytics replaces Image.open with one that answers a corrupt file by installing a HEIF plugin.
_open = Image.open
# malloc keeps a freed block of Pillow's usual 16 MB for its thread, so each thread would hold its own peak.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 << 20))


class Encoded(NamedTuple):
    """The content of an image file."""

    name: str
    content: bytes


ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Encoded


def read_image(image: ImageLike, admission: Admission = UNSHARED) -> np.ndarray:
    """uint8 RGB `[H, W, 3]`, the right way up."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise BadInput(
                f"An image array is {image.dtype} {list(image.shape)}. "
                "Pass uint8 RGB of shape [height, width, 3]."
            )
        check_size("An image array", image.shape[1], image.shape[0], image.size)
        return image
    with decoded(image, admission) as rgb:
        return as_array(rgb)


def as_array(rgb: Image.Image) -> np.ndarray:
    """A large image goes in strips, since `np.asarray` holds two whole copies at once."""
    rows = _STRIP_PIXELS // rgb.width
    if rgb.height <= rows:
        return np.asarray(rgb)
    pixels = np.empty((rgb.height, rgb.width, 3), np.uint8)
    for top in range(0, rgb.height, rows):
        pixels[top : top + rows] = np.asarray(rgb.crop((0, top, rgb.width, min(top + rows, rgb.height))))
    return pixels


@contextmanager
def decoded(image: ImageLike, admission: Admission = UNSHARED) -> Iterator[Image.Image]:
    """Valid inside the block. Its memory is freed before the next image is let in."""
    with _opened(image, admission) as opened:
        rgb = _decode(opened, _name(image))
        try:
            yield rgb
        finally:
            if rgb is not opened:
                rgb.close()


def read_file(path: str | os.PathLike[str]) -> Encoded | str | os.PathLike[str]:
    """In memory. A huge file, a pipe and any failure are left to the decoder."""
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow)
        if (size := os.fstat(file.fileno()).st_size) and size <= _MOST_READ_AHEAD:
            return Encoded(os.fspath(path), file.read(size))
    return path


def orientation(file: Encoded) -> int:
    with _opened(file) as image:
        return _orientation(image)


def _orientation(image: Image.Image) -> int:
    """Metadata that cannot be read does not spoil the picture."""
    with suppress(Exception):
        stated = image.getexif().get(ExifTags.Base.Orientation, 1)
        number = int(stated[0] if isinstance(stated, tuple | bytes) else stated)
        return number if number in _TURNS else 1
    return 1


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height as `read_image` would give them, without decoding."""
    with _opened(path) as image:
        turned = _orientation(image) > 4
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
def _opened(image: object, admission: Admission = UNSHARED) -> Iterator[Image.Image]:
    if not isinstance(image, str | os.PathLike | Image.Image | Encoded):
        raise BadInput(
            f"Unsupported image type: {type(image).__name__}. Pass a path, bytes, a binary file, "
            "a PIL image, or a uint8 array or tensor."
        )
    try:
        with ExitStack() as stack:
            yield _admitted(image, admission, stack)
    except BadInput:
        raise
    except FileNotFoundError as error:
        raise BadInput(f"The image {image} does not exist. Check the path.") from error
    except UnidentifiedImageError as error:
        raise unreadable(_name(image), f"its format is unknown; wtk reads {_FORMAT_NAMES}") from error
    except Image.DecompressionBombError as error:
        raise too_large(_name(image), admission.max_pixels) from error
    except MemoryError as error:
        raise BadInput(f"{_name(image)} does not fit in the free memory. Scale it down.") from error
    except Exception as error:  # a decoder may raise anything for a file that it does not expect
        is_cut = str(error).startswith("image file is truncated")
        raise unreadable(_name(image), CUT_SHORT if is_cut else summarise(error)) from error


def _admitted(image: ImageLike, admission: Admission, stack: ExitStack) -> Image.Image:
    name = _name(image)
    if isinstance(image, Image.Image):
        if image.format == "EPS" and getattr(image, "tile", None):
            raise unreadable(name, "it is PostScript")
        stack.enter_context(admission.admit(name, *image.size))
        return image
    # Not by its path: Pillow would map an uncompressed TIFF with its turned size, scrambling it.
    file: BinaryIO = io.BytesIO(image.content) if isinstance(image, Encoded) else Path(name).open("rb")  # noqa: SIM115
    file = file if stack.enter_context(file).seekable() else io.BytesIO(file.read())
    start = file.read(30)
    if size := _webp_size(start):
        stack.enter_context(admission.admit(name, *size))
    opened = _open_file(file, start)
    if not size:
        stack.enter_context(admission.admit(name, *opened.size))
    stack.callback(vars(opened).pop, "_decoder", None)  # WebP's, which holds two pictures and outlives close
    stack.callback(opened.close)
    return opened


def _webp_size(start: bytes) -> tuple[int, int] | None:
    """Pillow sets aside memory for a WebP's pixels as soon as it opens the file."""

    def bits(byte: int, skipped: int, count: int) -> int:
        return int.from_bytes(start[byte:], "little") >> skipped & (1 << count) - 1

    return {
        b"WEBPVP8X": (bits(24, 0, 24) + 1, bits(27, 0, 24) + 1),
        b"WEBPVP8L": (bits(21, 0, 14) + 1, bits(21, 14, 14) + 1),
        b"WEBPVP8 ": (bits(26, 0, 14), bits(28, 0, 14)),
    }.get(start[8:16])


class _JpegWithoutDpi(JpegImageFile):
    """Pillow gives up on a file whose EXIF has the resolution as text."""

    def _read_dpi_from_exif(self) -> None:
        pass


def _open_file(file: BinaryIO, start: bytes) -> Image.Image:
    try:
        return _open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if start.startswith(b"\xff\xd8\xff"):
            return _JpegWithoutDpi(file)
        if start[4:8] != b"ftyp":
            raise
    from pillow_heif import HeifImageFile

    return HeifImageFile(file)


def unreadable(name: str, why: str) -> BadInput:
    return BadInput(f"{name} cannot be read as an image ({why}). Replace it, or leave it out.")


def _decode(image: Image.Image, name: str) -> Image.Image:
    if not image.width or not image.height:
        raise BadInput(f"{name} is empty. Pass an image with at least one pixel.")
    if depth.has_deep_planes(image):
        raise BadInput(f"{name} stores each colour in a plane of 16 bits. Save it interleaved, or as PNG.")
    is_deep = depth.is_deep_colour(image)
    image.load()
    # Not by exif_transpose, which writes the metadata again and fails on any odd tag.
    if (turn := _orientation(image)) != 1:
        image = image.transpose(_TURNS[turn])
    if image.mode.startswith("I"):
        image = depth.to_8_bits(image, name)
    elif is_deep:
        depth.refuse_flat(image := image.convert("RGB"), name)
    elif image.mode == "F":
        raise BadInput(f"{name} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
