"""Batch sizes from a program's log, or from JSON."""

import json
import re
from pathlib import Path

from toolkit.deployment.cells import FORMS, bad_size, size_of, traffic_of_counts
from toolkit.deployment.traffic import Traffic
from toolkit.errors import BadInput

_QUOTE = r"""\\?["']?"""
_NOT_A_SETTING = "".join(
    f"(?<!{word} )" for word in ("max", "maximum", "avg", "average", "mean", "preferred")
)
# The surest first.
_KEYS = (
    rf"batch[ _-]?size{_QUOTE}[ \t]*[=:]?",
    rf"bs{_QUOTE}[ \t]*[=:]",
    rf"batch{_QUOTE}[ \t]*[=:]",
    "batch of",
)
_PATTERNS = [
    re.compile(rf"(?=b)(?<![a-z0-9_])(?<![a-z]-){_NOT_A_SETTING}{key}[ \t]*{_QUOTE}(-?[0-9]+(?:\.[0-9]+)?)")
    for key in _KEYS
]
_TALLY = re.compile(r"\bcount\W+[0-9]|\} +[0-9]|^\s*[0-9]+\s+batch")


def read_json(path: Path, text: str) -> Traffic | None:
    """A list of sizes, a list of size and count pairs, or counts by size."""
    try:
        content = (
            json.loads(text, parse_int=str, parse_float=str) if text.lstrip()[:1] in ("[", "{") else None
        )
    except (ValueError, RecursionError):
        return None
    if isinstance(content, dict) and all(key.isdigit() for key in content):
        content = [list(pair) for pair in content.items()]
    if not isinstance(content, list):
        return None
    if all(isinstance(item, list) and len(item) == 2 for item in content):
        return traffic_of_counts(path, [(1, str(size), str(count)) for size, count in content])
    if not all(isinstance(item, str) and item[:1] in "-0123456789" for item in content):
        return None
    if wrong := [item for item in content if size_of(item) is None]:
        raise bad_size(path, text.count("\n", 0, text.index(wrong[0])) + 1, wrong[0])
    return Traffic.of_log(path.name, [size for item in content if (size := size_of(item))])


def read_log(path: Path, text: str) -> Traffic:
    """By the spelling that is used most; a start-up line may give a batch size in another."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text).lower()
    found = [pattern.findall(text) for pattern in _PATTERNS]
    best = max(range(len(found)), key=lambda index: len(found[index]))
    if any(size_of(each) is None for each in set(found[best])):
        wrong = next(match for match in _PATTERNS[best].finditer(text) if size_of(match[1]) is None)
        raise bad_size(path, text.count("\n", 0, wrong.start()) + 1, wrong[1])
    sizes = [size for each in found[best] if (size := size_of(each))]
    if len(sizes) > 3 and "size" not in _KEYS[best] and sizes == list(range(sizes[0], sizes[0] + len(sizes))):
        raise BadInput(f"{path} numbers its batches, and does not give their sizes by name. {FORMS}")
    if len(set(sizes)) == len(sizes) > 0 and any(map(_TALLY.search, text.splitlines())):
        raise BadInput(
            f"{path} seems to give a count for each size, where a log has a line for each call. {FORMS}"
        )
    return Traffic.of_log(path.name, sizes)
