"""Finding the image files in a folder."""

import logging
import mimetypes
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.images.drawing import PREVIEW, is_drawn

log = logging.getLogger(__name__)

SAMPLES = Path(__file__).parents[1] / "samples"
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".gif"}
SUFFIXES |= {".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".pnm", ".jpe", ".mpo"}
# Pictures that Python's table of types may lack.
_OTHER_PICTURES = {".jxl", ".jp2", ".j2k", ".psd", ".eps", ".tga", ".exr", ".hdr", ".dcm", ".qoi"}
_OTHER_PICTURES |= {".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef"}
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(hei|avi|mif)", re.DOTALL
)
_MOST_NAMED = 5

ImageSource = Path | Sequence[Path] | None  # a folder, the images themselves, or the bundled ones


def find_images(folder: ImageSource) -> list[Path]:
    """Every image under `folder`, in a fixed order. None gives the bundled photographs."""
    if isinstance(folder, Sequence):
        return list(folder)
    return search(folder or SAMPLES)[0]


def search(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images, and the files that look like pictures and are not read. It warns of those."""
    if not folder.is_dir():
        raise BadInput(f"--images {folder} is not a folder. Give a folder of images.")
    files = visible_files(folder)
    found = [path for path in files if path.suffix.lower() in SUFFIXES and path.exists()]
    unread = [path for path in sorted({*files} - {*found}) if _looks_like_a_picture(path)]
    if unread:
        names = ", ".join(str(path.relative_to(folder)) for path in unread[:_MOST_NAMED])
        log.warning(
            "%s in %s will not be read: %s. Save each as JPEG or PNG, with that extension.",
            "1 picture" if len(unread) == 1 else f"{len(unread):,} pictures",
            folder,
            names + f" and {len(unread) - _MOST_NAMED:,} more" * (len(unread) > _MOST_NAMED),
        )
    if not found:
        raise BadInput(
            f"{folder} holds no images. Give a folder with JPEG, PNG, WebP, HEIC, BMP or TIFF files."
        )
    return found, unread


def visible_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if (path.is_file() or not path.exists())  # or a link that leads nowhere
        # Hidden entries are thumbnails, checkpoints and macOS's "._" companions.
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not (path.name.endswith(PREVIEW) and is_drawn(path))
    ]


def _looks_like_a_picture(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES or suffix in _OTHER_PICTURES:
        return True
    if kind := mimetypes.guess_type(f"a{suffix}")[0]:
        return kind.startswith("image/")
    with suppress(OSError), path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(16)))
    return False


def are_bundled(images: ImageSource) -> bool:
    """Whether these are wtk's own photographs, which say nothing about the user's."""
    return all(path.resolve().parent == SAMPLES.resolve() for path in find_images(images))
