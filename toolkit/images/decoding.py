"""Finding and reading images, and fitting them to a model's canvas."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from toolkit.errors import BadInput, summarise
from toolkit.package.manifest import Canvas

SAMPLES = Path(__file__).parents[1] / "samples"
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
}
MAX_PIXELS = 170_000_000  # just under the size at which Pillow itself refuses
PADDING = 114  # the grey that YOLO models are trained with

# Ultralytics replaces Image.open with one that answers a corrupt file by installing a HEIF plugin.
_open = Image.open

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Placement:
    """Where an image of `width` by `height` lies on the canvas."""

    width: int
    height: int
    scale_x: float = 1.0
    scale_y: float = 1.0
    left: int = 0
    top: int = 0

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """New boxes in the image's own pixels, clipped to it."""
        return to_images(boxes[None], [self])[0]

    @property
    def inner(self) -> tuple[int, int]:
        """Its width and height on the canvas."""
        return round(self.width * self.scale_x), round(self.height * self.scale_y)

    @functools.cached_property
    def frame(self) -> np.ndarray:
        """The offset, the scale and the limit of each of a box's four numbers."""
        pairs = (self.left, self.top), (self.scale_x, self.scale_y), (self.width, self.height)
        return np.array([pair * 2 for pair in pairs], np.float32)


def to_images(boxes: np.ndarray, placements: Sequence[Placement]) -> np.ndarray:
    """`Placement.to_image` for `[images, n, 4]` at once."""
    first = placements[0]
    if any(each is not first for each in placements):
        offset, scale, limit = np.array([each.frame for each in placements]).swapaxes(0, 1)[:, :, None]
    elif (first.left, first.top, first.scale_x, first.scale_y) == (0, 0, 1, 1):
        return np.minimum(np.maximum(boxes, 0), first.frame[2])
    else:
        offset, scale, limit = first.frame
    return np.minimum(np.maximum((boxes - offset) / scale, 0), limit)


def find_images(folder: Path | None) -> list[Path]:
    """Every image under `folder`, in a fixed order. None gives the bundled photographs."""
    folder = folder or SAMPLES
    if not folder.is_dir():
        raise BadInput(f"--images {folder} is not a folder. Give a folder of images.")
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        # Hidden entries are thumbnails, checkpoints and macOS's "._" companions.
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise BadInput(f"{folder} holds no images. Give a folder with JPEG, PNG, WebP, BMP or TIFF files.")
    return found


def read_image(image: ImageLike) -> np.ndarray:
    """uint8 RGB `[H, W, 3]`, the right way up."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise BadInput(
                f"An image array is {image.dtype} {list(image.shape)}. "
                "Pass uint8 RGB of shape [height, width, 3]."
            )
        return image
    with _opened(image) as opened:
        return np.asarray(_decode(opened, _name(image)))


def read_fitted(image: ImageLike, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    """`fit(read_image(image))` without the full-size copies, which hold the GIL against other decoders."""
    if isinstance(image, np.ndarray):
        return fit(read_image(image), canvas)
    with _opened(image) as opened:
        return _fit(_decode(opened, _name(image)), canvas)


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
        return (image.height, image.width) if turned else image.size


def _name(image: object) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "A PIL image"


@contextmanager
def _opened(image: object) -> Iterator[Image.Image]:
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise BadInput(f"An image is a {type(image).__name__}. Pass a path, a PIL image or a uint8 array.")
    try:
        with nullcontext(image) if isinstance(image, Image.Image) else _open(image) as opened:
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


def fit(pixels: np.ndarray, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    height, width = pixels.shape[:2]
    if (height, width) == (canvas.height, canvas.width):
        return pixels, Placement(width, height)
    fitted, placement = _fit(Image.fromarray(pixels), canvas)
    return np.require(fitted, requirements="W"), placement


@functools.lru_cache(256)
def place(width: int, height: int, canvas: Canvas) -> Placement:
    inner_w, inner_h = canvas.width, canvas.height
    if canvas.resize == "letterbox":
        scale = min(canvas.width / width, canvas.height / height)
        inner_w, inner_h = max(1, round(width * scale)), max(1, round(height * scale))
    left, top = (canvas.width - inner_w) // 2, (canvas.height - inner_h) // 2
    return Placement(width, height, inner_w / width, inner_h / height, left, top)


def _fit(image: Image.Image, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    placement = place(*image.size, canvas)
    (inner_w, inner_h), left, top = placement.inner, placement.left, placement.top
    fitted = inner = np.asarray(image.resize((inner_w, inner_h), Image.Resampling.BILINEAR))
    if (inner_h, inner_w) != (canvas.height, canvas.width):
        fitted = np.full((canvas.height, canvas.width, 3), PADDING, np.uint8)
        fitted[top : top + inner_h, left : left + inner_w] = inner
    return fitted, placement


def normalise(fitted: np.ndarray, canvas: Canvas) -> np.ndarray:
    """float32 `[3, H, W]`, for graphs that keep the model's own input."""
    mean, std = np.array([canvas.mean, canvas.std], dtype=np.float32)[..., None, None]
    # Planes first: NumPy is several times slower along an axis of three.
    planes = fitted.transpose(2, 0, 1).astype(np.float32, order="C")
    planes /= np.float32(255)
    planes -= mean
    planes /= std
    return planes
