"""`--tile` and `--overlap`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from toolkit.errors import BadInput
from toolkit.package.literals import Size
from toolkit.package.sizes import parse_sizes

if TYPE_CHECKING:
    from toolkit.images.tiling import Tiling

Tile = Annotated[
    str | None, Option(metavar="N|HxW", help="Run a larger picture in tiles of this size, in its own pixels.")
]
Tiles = Annotated[
    str | None,
    Option(
        "--tile",
        metavar="N|HxW,...|auto",
        help="Run large pictures in tiles. Of several sizes, or with auto, one is chosen.",
    ),
]
Overlap = Annotated[
    float | None, Option(metavar="SHARE", help="How much of a tile its neighbour sees too. Default: 0.2.")
]


@dataclass(frozen=True)
class Asked:
    sizes: tuple[Size, ...]  # none without --tile, and with auto
    overlap: float
    is_choice: bool  # among several sizes, or auto


def parse(tile: str | None, overlap: float | None) -> Asked:
    from toolkit.images.tiling import LEAST_SIDE, OVERLAP, checked_overlap

    if overlap is not None and tile is None:
        raise BadInput("--overlap is for tiles. Add --tile, or drop it.")
    sizes = () if tile is None or tile.strip().lower() == "auto" else parse_sizes(tile, "--tile")
    if any(min(each) < LEAST_SIDE for each in sizes):
        raise BadInput(f"--tile {tile} is too small. Use sides of {LEAST_SIDE} or more.")
    share = OVERLAP if overlap is None else checked_overlap("--overlap", overlap)
    return Asked(sizes, share, tile is not None and len(sizes) != 1)


def tiling(tile: str | None, overlap: float | None) -> "Tiling | None":
    """For a command that takes one size."""
    from toolkit.images.tiling import Tiling

    if (asked := parse(tile, overlap)).is_choice:
        raise BadInput(f"--tile {tile} is not one size. wtk compare --tile auto finds the best one.")
    return Tiling(asked.sizes[0], asked.overlap) if asked.sizes else None
