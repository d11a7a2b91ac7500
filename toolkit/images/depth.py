"""From 16 bits a value to 8."""

import numpy as np
from PIL import ExifTags, Image

from toolkit.errors import BadInput

_LEAST_SPAN = 32  # of the 256 levels. Data of 13 bits or fewer stays under it.
_STRAYS = 10_000  # one pixel in so many, at either end, may be dead or hot


def is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow will drop the lower 8 bits as it loads the image. Ask before that."""
    layouts = str([tile.args for tile in getattr(image, "tile", None) or ()])
    return not image.mode.startswith("I") and any(
        mark in layouts for mark in (";16B", ";16L", ";16N", "65535")
    )


def has_deep_planes(image: Image.Image) -> bool:
    """Pillow reads these as planes of 8 bits, which gives stripes."""
    tags, tiles = getattr(image, "tag_v2", {}), getattr(image, "tile", None) or ()
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return is_planar and tags[ExifTags.Base.BitsPerSample][0] > 8 and any(tile[0] == "raw" for tile in tiles)


def to_8_bits(image: Image.Image, name: str) -> Image.Image:
    """For grey. Pillow would clip it at 255, leaving a white picture."""
    values = np.asarray(image)
    shades = Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    low, high = int(values.min()), int(values.max())
    # A dim picture that was only widened from 8 bits loses nothing.
    is_widened = 0 <= low <= high <= 65535 and not ((values % 257).any() and (values % 256).any())
    if low < high and not is_widened:
        # A sensor's dead pixels and an empty border are black or white, and show nothing.
        live = values[(values > 0) & (values < 65535)]
        if live.size > 0.9 * values.size and live.min() < live.max():
            low, high = int(live.min()), int(live.max())
        shown = Image.fromarray((values >= low) & (values <= high))
        refuse_flat(shades, name, f" Its values run from {low:,} to {high:,}.", shown)
    return shades


def refuse_flat(shades: Image.Image, name: str, detail: str = "", mask: Image.Image | None = None) -> None:
    counts = np.reshape(shades.histogram(mask), (-1, 256)).sum(0).cumsum()
    strays = counts[-1] // _STRAYS
    low, high = counts.searchsorted([strays + 1, counts[-1] - strays])
    if high - low < _LEAST_SPAN:
        raise BadInput(
            f"{name} has 16 bits a value and uses only a narrow range of them, so in 8 bits it would be "
            f"nearly flat.{detail} Scale its values to 8 bits, as the model's training images were."
        )
