"""Input sizes as people write them: `640`, `384x640`, or several with commas."""

import re
from collections.abc import Iterable

from toolkit.errors import BadInput
from toolkit.package.literals import Size

MIN_SIDE, MAX_SIDE = 8, 8192
MAX_SIZES = 16


def parse_sizes(text: str, name: str = "--size") -> tuple[Size, ...]:
    parts = text.split(",")
    if len(parts) > MAX_SIZES:
        raise BadInput(f"{name} has {len(parts)} sizes, and the limit is {MAX_SIZES}. List fewer.")
    sizes = tuple(dict.fromkeys(_parse(part, name) for part in parts))
    if len(parts) == len(sizes) == 2 and all(part.strip().isdecimal() for part in parts):
        (first, _), (second, _) = sizes
        raise BadInput(
            f"{name} {text!r} may mean one size or two. "
            f"Write {first}x{second} for height x width, or {format_sizes(sizes)} for two squares."
        )
    return sizes


def _parse(text: str, name: str) -> Size:
    match = re.fullmatch(r"([0-9]{1,9})(?:\s*[x\u00d7]\s*([0-9]{1,9}))?", text.strip().lower())
    if not match:
        raise BadInput(
            f"{name} {text!r} is not a size. Write 640, height x width as in 384x640, "
            "or several as in 384x640,640x384."
        )
    height, width = int(match[1]), int(match[2] or match[1])
    if not (MIN_SIDE <= height <= MAX_SIDE and MIN_SIDE <= width <= MAX_SIDE):
        raise BadInput(f"{name} {text} is out of range. Use sides from {MIN_SIDE} to {MAX_SIDE}.")
    return height, width


def format_sizes(sizes: Iterable[Size]) -> str:
    return ",".join(f"{height}x{width}" for height, width in sizes)
