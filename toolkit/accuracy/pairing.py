"""Which entry of an annotation file describes which image."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import BadInput


def _parts(name: str | Path) -> tuple[str, ...]:
    """The file's name, then its folders from the inside out."""
    # File systems and archives differ in their slashes, their case and how they compose accents.
    text = unicodedata.normalize("NFC", str(name)).replace("\\", "/").casefold()
    return tuple(part for part in reversed(text.split("/")) if part not in ("", "."))


def pair_up(ours: Sequence[Path], theirs: Sequence[str | Path], source: Path) -> dict[int, int]:
    """For each of our paths, the one of theirs that shares its name and the most folders above that."""
    by_ending, by_path = defaultdict(list), defaultdict(list)
    for index, parts in enumerate(map(_parts, theirs)):
        by_path[parts].append(index)
        for depth in range(1, len(parts) + 1):
            by_ending[parts[:depth]].append(index)

    claims = defaultdict(list)
    for place, path in enumerate(ours):
        # The name of the images' own folder may be what tells train from val.
        parts = _parts(os.path.abspath(path))  # noqa: PTH100 (resolve would follow a link to the image)
        shared = next(
            (parts[:depth] for depth in range(len(parts), 0, -1) if parts[:depth] in by_ending), None
        )
        if shared:
            options = by_path.get(shared) or by_ending[shared]
            if len(options) > 1:
                raise BadInput(
                    f"{source} has several entries that could be {path}. Give it paths that tell them apart."
                )
            claims[options[0]].append(((len(shared), shared in by_path, -len(parts)), place))
    pairs = {}
    folders_agree = any(score[0] > 1 for rivals in claims.values() for score, _ in rivals)
    for index, rivals in claims.items():
        rivals.sort(reverse=True)
        if folders_agree and rivals[0][0][:2] == (1, False):
            continue  # a namesake in another folder, such as train's for one of val's
        if len(rivals) > 1 and rivals[0][0] == rivals[1][0]:
            both = f"{ours[rivals[0][1]]} or {ours[rivals[1][1]]}"
            raise BadInput(f"{theirs[index]} in {source} could describe {both}. Rename one of the images.")
        pairs[rivals[0][1]] = index
    return pairs
