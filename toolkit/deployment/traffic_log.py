"""Batch sizes from a program's log, or from JSON."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

from toolkit.deployment.cells import FORMS, bad_size, size_of, traffic_of_counts
from toolkit.deployment.traffic import Traffic
from toolkit.deployment.traffic_table import read_records, unnamed_pairs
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
_COUNTS = "counts?|calls|requests|frequency|freq|occurrences|hits|times|batches|n"
# As in "calls=900", "900 calls", a Prometheus counter, and a line that uniq -c has counted.
_TALLY = re.compile(
    rf"(?<![a-z])({_COUNTS})\W+[0-9]|[0-9] +({_COUNTS})\b|\}} +[0-9]|^\s*[0-9]+\s+\W*b|^ +[0-9]+ "
    r"|[0-9] ?(: | x | ->|=>) *[0-9.]+ ?%?$|\"value\": *[0-9]"
)
_COUNTED = re.compile(rf"(?<![a-z])({_COUNTS})\W*[=:]\W*[0-9]")
_OWN_LINE = re.compile(rf"^[ -]*({_COUNTS}): *[0-9]+\s*$", re.MULTILINE)  # as in YAML
_SURE_TALLY = re.compile(
    r"^ {2,}[0-9]+ \S|^\w+\{.*\} +[0-9]|(?<![a-z])(calls|frequency|occurrences)\W*[=:]\W*[0-9]"
)


def read_json(path: Path, text: str) -> Traffic | None:
    """A list of sizes, of pairs or of records; records on a line each; or counts by size."""
    if text.lstrip()[:1] not in ("[", "{"):
        return None
    content = _parse(path, text)
    if content is None and text.lstrip().startswith("{"):
        records = [(at, _parse(path, line)) for at, line in enumerate(text.splitlines(), 1) if line.strip()]
        return read_records(path, records) if all(isinstance(each, dict) for _, each in records) else None
    if isinstance(content, dict):
        if all(key.isdigit() for key in content):
            return traffic_of_counts(path, [(1, size, str(count)) for size, count in content.items()])
        lists = [
            value
            for value in content.values()
            if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        content = lists[0] if len(lists) == 1 else [content]
    if not isinstance(content, list):
        return None
    if content and all(isinstance(item, dict) for item in content):
        return read_records(path, [(1, item) for item in content])
    if all(isinstance(item, list) and len(item) == 2 for item in content):
        return unnamed_pairs(path, [(1, str(size), str(count)) for size, count in content])
    if not all(isinstance(item, str) and item[:1] in "-0123456789" for item in content):
        return None
    if wrong := [item for item in content if size_of(item) is None]:
        raise bad_size(path, text.count("\n", 0, text.index(wrong[0])) + 1, wrong[0])
    return Traffic.of_log(path.name, [size for item in content if (size := size_of(item))])


def _parse(path: Path, text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        return None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply. {FORMS}") from None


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
    lines = islice(filter(_PATTERNS[best].search, text.splitlines()), 50)
    tally = _TALLY if len(set(sizes)) == len(sizes) else _SURE_TALLY
    if sizes and (all(map(tally.search, lines)) or (_COUNTED if tally is _TALLY else _OWN_LINE).search(text)):
        raise BadInput(
            f"{path} seems to give a count for each size, where a log has a line for each call. {FORMS}"
        )
    return Traffic.of_log(path.name, sizes)
