"""Batch sizes as people write them: `8`, `1-8`, `1,2,4,8` or a mix."""

import re
from collections.abc import Iterable
from itertools import groupby

from toolkit.errors import BadInput

MAX_BATCH = 1024
DEFAULT_BATCHES = tuple(range(1, 9))


def parse_batches(text: str, name: str = "--batch") -> tuple[int, ...]:
    sizes: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:[-\u2013]\s*([0-9]{1,18})\s*)?", part)
        if not match:
            raise BadInput(f"{name} {text!r} is not a list of sizes. Write 8, 1-8, 1,2,4,8 or a mix.")
        low, high = int(match[1]), int(match[2] or match[1])
        if low > high:
            raise BadInput(f"{name} has the range {low}-{high}, which runs backwards. Write {high}-{low}.")
        if low < 1 or high > MAX_BATCH:
            raise BadInput(f"{name} {part.strip()} is out of range. Use sizes from 1 to {MAX_BATCH}.")
        sizes.update(range(low, high + 1))
    return tuple(sorted(sizes))


def format_batches(sizes: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(sizes))), key=lambda item: item[1] - item[0])
    spans = [[size for _, size in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
