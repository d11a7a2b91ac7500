"""Finding the image files in a folder."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.images.drawing import PREVIEW, is_drawn

SAMPLES = Path(__file__).parents[1] / "samples"
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".gif"}
SUFFIXES |= {".ppm", ".pgm"}

ImageSource = Path | Sequence[Path] | None  # a folder, the images themselves, or the bundled ones


def find_images(folder: ImageSource) -> list[Path]:
    """Every image under `folder`, in a fixed order. None gives the bundled photographs."""
    if isinstance(folder, Sequence):
        return list(folder)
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
        and not (path.name.endswith(PREVIEW) and is_drawn(path))
    ]
    if not found:
        raise BadInput(f"{folder} holds no images. Give a folder with JPEG, PNG, WebP, BMP or TIFF files.")
    return found


def are_bundled(images: ImageSource) -> bool:
    """Whether these are wtk's own photographs, which say nothing about the user's."""
    return all(path.resolve().parent == SAMPLES.resolve() for path in find_images(images))
