"""Batch sizes and counts, from the text of a cell."""

import functools
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from toolkit.deployment.traffic import Traffic
from toolkit.errors import BadInput
from toolkit.package.batches import MAX_BATCH

SHARED_CALLS = 1000  # what a table of shares stands for
FORMS = "Give a table with the columns size,count, one size a line, or a log with batch_size=N in its lines."


def number(text: str) -> Decimal | None:
    if "," in text and "." in text:  # the later one is the decimal mark
        text = text.replace(min(",.", key=text.rindex), "")
    text = text.replace(",", ".")
    is_number = re.fullmatch(r"\+?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?0?[0-9])?", text)
    return Decimal(text) if is_number else None


@functools.lru_cache(4096)
def _size_of(text: str) -> int | None:
    """0 for an empty batch, which is no call."""
    size = number(text.lstrip("'"))
    return None if size is None or size % 1 or size > MAX_BATCH else int(size)


def _bad_size(source: Path, line: int, text: str) -> BadInput:
    return BadInput(
        f"{source}, line {line}: the batch size {text[:40]!r} is not a whole number from 1 to {MAX_BATCH}. "
        "Correct or remove it."
    )


def traffic_of_calls(source: Path, cells: Iterable[tuple[int, str]]) -> Traffic:
    """From each call's line and size."""
    sizes = []
    for line, text in cells:
        if (size := _size_of(text)) is None:
            raise _bad_size(source, line, text)
        if size:
            sizes.append(size)
    return Traffic.of_log(source.name, sizes)


def traffic_of_counts(source: Path, cells: Sequence[tuple[int, str, str]]) -> Traffic:
    """From (line, size, count). Counts that are not whole are shares."""
    texts = [re.sub(r"[\s'\u2019_]", "", count) for _, _, count in cells]
    for mark in ",.":
        # 1.200 is twelve hundred, unless the column shows that this mark starts a fraction.
        grouped = re.compile(rf"[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+((?!\{mark})[.,]00?)?")
        if all(grouped.fullmatch(text) for text in texts if mark in text):
            texts = [text.replace(mark, "") for text in texts]
    weights: dict[int, Decimal] = {}
    for (line, size_text, count), text in zip(cells, texts, strict=True):
        size, weight = _size_of(size_text), number(text.removesuffix("%"))
        if size is None:
            raise _bad_size(source, line, size_text)
        if weight is None:
            raise BadInput(
                f"{source}, line {line}: the count {count[:40]!r} is not a number from 0 up. "
                "Correct or remove it."
            )
        if size and weight:
            weights[size] = weights.get(size, 0) + weight
    total = sum(weights.values())
    if any(weight % 1 for weight in weights.values()) or any("%" in text for text in texts):
        weights = {size: max(SHARED_CALLS * weight / total, Decimal(1)) for size, weight in weights.items()}
    return Traffic(source.name, {size: round(weights[size]) for size in sorted(weights)})
