"""`--traffic`: a table as a spreadsheet saves it, JSON, or a program's log."""

import csv
import json
import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from toolkit.deployment.cells import FORMS, number, traffic_of_calls, traffic_of_counts
from toolkit.deployment.traffic import Traffic, describe_mix
from toolkit.errors import BadInput
from toolkit.system.files import read_text

log = logging.getLogger(__name__)

MAX_MEGABYTES = 128
_TOP = 50  # lines in which a header is looked for
_SEPARATORS = "\t", ";", ",", "|", " "
_SIZE_NAMES = "batchsize", "batchsizes", "size", "bs", "batch"
_COUNT_NAMES = "count", "counts", "calls", "frequency", "callcount", "requestcount"
_MAYBE_COUNTS = "requests", "share", "percent", "n"  # each could also be a fact about one call
_TOTAL = re.compile(r"\W*((grand )?total(s|e)?|sum(me)?|gesamt\w*|[0-9]+ rows?( in set)?)\b", re.IGNORECASE)
_SETTINGS = "".join(f"(?<!{word} )" for word in ("max", "maximum", "avg", "average", "mean", "preferred"))
_SPELLINGS = [
    re.compile(rf"""(?=b)(?<![a-z0-9_-]){_SETTINGS}{key}[ \t\\"']*(-?[0-9]+(?:\.[0-9]+)?)""")
    for key in (r"""batch[ _-]?size[ \\"']*[=:]?""", r"""bs[ \\"']*[=:]""", r"""batch[ \\"']*[=:]""")
]
# As in "calls=900", a Prometheus counter, and a line that uniq -c has counted.
_TALLY = re.compile(
    r"(?<![a-z_])(calls|frequency)\W*[=:]\W*[0-9]|^\w+\{.*\} +[0-9]|^ {2,}[0-9]+ \S", re.MULTILINE
)
# These are tallies only if no size comes twice.
_MAYBE_TALLY = re.compile(r"\b(count|calls|requests|times)\b|[0-9]: [0-9]+$", re.MULTILINE)

NumberedCells = tuple[int, Sequence[str]]  # its line's number, and its cells


def read_traffic(path: Path, named_by: str = "--traffic") -> Traffic:
    text = read_text(path, named_by, MAX_MEGABYTES)
    try:
        traffic = _read_json(path, text) or _read_table(path, text) or _read_log(path, text)
    except (csv.Error, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a table ({error}). {FORMS}") from error
    if not traffic.counts:
        raise BadInput(f"{path} holds no batch sizes under a name that wtk knows. {FORMS}")
    form = "a log" if traffic.order else "a table"
    log.info("Read %s as %s of %s calls: %s.", path, form, f"{traffic.calls:,}", describe_mix(traffic.counts))
    return traffic


def _unclear(path: Path) -> BadInput:
    return BadInput(
        f"{path} does not say what its columns are, and could mean two things. For counts, put the header "
        "size,count above lines such as 1,900. For a log, write one batch size on each line."
    )


def _read_json(path: Path, text: str) -> Traffic | None:
    """Counts by size, a list of sizes, or records: in a list or on a line each."""
    if text.lstrip()[:1] not in ("[", "{"):
        return None
    document = _parsed(text)  # a log has one on each line instead
    content = document or _parsed(f"[{','.join(filter(str.strip, text.splitlines()))}]")
    if isinstance(content, dict) and all(map(str.isdigit, content)):
        return traffic_of_counts(path, [(1, size, str(count)) for size, count in content.items()])
    items = content if isinstance(content, list) else [content]
    if all(isinstance(item, str) for item in items):
        return traffic_of_calls(path, ((1, item) for item in items))
    if not document:  # a log has other records too
        items = [item for item in items if isinstance(item, dict) and "batch_size" in item] or items
    keys = list(items[0]) if all(isinstance(item, dict) for item in items) else []
    if _has_sizes(keys) and all(isinstance(item.get(keys[_size_column(keys)]), str) for item in items):
        rows = [(at, [str(item.get(key, "")) for key in keys]) for at, item in enumerate(items, 1)]
        return _of_rows(path, keys, rows)
    if document:
        raise _unclear(path)
    return None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        return None


def _read_table(path: Path, text: str) -> Traffic | None:
    # Without empty rows, rules and comments.
    lines = [
        (at, line)
        for at, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t\xa0,;|"-:=+') and not re.match(r"# (?!.*size.count)", line)
    ]
    for index, (_, header) in enumerate(lines[:_TOP]):
        for separator in _SEPARATORS:
            if _has_sizes(names := _cells(header, separator)):
                # Beside the sizes, "sum" may be a name. Then only the last rows can be totals.
                totals_from = 0 if _size_column(names) == 0 else lines[-2:][0][0]
                below = [
                    (at, line)
                    for at, line in lines[index + 1 :]
                    if line != header and not (at >= totals_from and _TOTAL.match(line))
                ]
                if below and not re.search("[0-9]", below[0][1]):
                    del below[0]  # a row of units
                if _heads(names, separator, _cells(below[0][1], separator) if below else None):
                    return _of_rows(path, names, [(at, _cells(line, separator)) for at, line in below])
    if all(re.fullmatch(r"[ \"]*[0-9]+(\.0*)?[ \",;]*", line) for _, line in lines):
        return traffic_of_calls(path, ((at, line.strip(' ",;')) for at, line in lines))
    is_numbers = not any(re.search("[a-zA-Z]", line) for _, line in lines[1:_TOP])
    if is_numbers and not any(spelling.search(lines[0][1].lower()) for spelling in _SPELLINGS):
        raise _unclear(path)  # with no header, or one that is not known
    return None


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.sub(r"(?i)batch size", "batch_size", line).split()
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _plain(header: Sequence[str]) -> list[str]:
    names = [re.sub(r"\(.*\)|^(number of|num_)|[\W_]", "", cell.casefold()) for cell in header]
    is_pivot = len(names) == 2 and names[0] == "rowlabels" and names[1].removeprefix("countof") in _SIZE_NAMES
    return (
        ["size", "count"] if is_pivot else ["count" if name.startswith("countof") else name for name in names]
    )


def _has_sizes(header: Sequence[str]) -> bool:
    names = _plain(header)
    return not any(map(str.isdigit, names)) and any(name in _SIZE_NAMES for name in names)


def _size_column(header: Sequence[str]) -> int:
    names = _plain(header)
    return next(names.index(name) for name in _SIZE_NAMES if name in names)


def _heads(header: Sequence[str], separator: str, first: Sequence[str] | None) -> bool:
    """A title or a sentence may have the word "size" too."""
    if separator != " " and set(_plain(header)) & set(_COUNT_NAMES):
        return True
    return first is None or (len(first) == len(header) and number(first[_size_column(header)]) is not None)


def _of_rows(path: Path, header: Sequence[str], rows: Sequence[NumberedCells]) -> Traffic:
    names, size = _plain(header), _size_column(header)
    if {"size", "batch"} <= set(names) and "batchsize" not in names:
        raise BadInput(
            f"{path} has the columns size and batch. Name the one with the batch sizes batch_size."
        )
    for at, cells in rows:
        if any(cells[len(header) :]):
            raise BadInput(f"{path}, line {at} has more columns than its header. {FORMS}")
    rows = [(at, [*cells, *[""] * (len(header) - len(cells))]) for at, cells in rows]
    has_repeats = len({cells[size] for _, cells in rows}) < len(rows)
    count = next((names.index(name) for name in (*_COUNT_NAMES, *_MAYBE_COUNTS) if name in names), None)
    if count is not None:
        if has_repeats and names[count] in _MAYBE_COUNTS:
            raise _unclear(path)
        return traffic_of_counts(path, [(at, cells[size], cells[count]) for at, cells in rows])
    # With each size once, another column of numbers may be their counts.
    others = (cell for _, cells in rows for column, cell in enumerate(cells) if column != size)
    if not has_repeats and any(number(cell) or cell.startswith("{") for cell in others):
        raise _unclear(path)
    traffic = traffic_of_calls(path, ((at, cells[size]) for at, cells in rows))
    if names[size] == "batch" and _is_numbering(traffic.order):
        raise BadInput(f"{path} seems to number its batches. Name the column of batch sizes batch_size.")
    return traffic


def _is_numbering(sizes: Sequence[int]) -> bool:
    """It counts up, and may start again, as with each epoch."""
    return len(sizes) > 3 and all(
        after == before + 1 or after == sizes[0] < before - 1 for before, after in pairwise(sizes)
    )


def _read_log(path: Path, text: str) -> Traffic:
    """By the spelling that is used most, since a start-up line may give a batch size in another."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", text).lower().splitlines()
    named = [(at, line) for at, line in enumerate(lines, 1) if "batch" in line or "bs" in line]
    found = max(
        ([(at, size) for at, line in named for size in spelling.findall(line)] for spelling in _SPELLINGS),
        key=len,
    )
    traffic = traffic_of_calls(path, found)
    sizes, start = list(traffic.order), "\n".join(lines[found[0][0] - 1 :][:2]) if found else ""
    is_numbering = _is_numbering(sizes) and "_size" not in start
    if is_numbering or _TALLY.search(start) or (len(set(sizes)) == len(sizes) and _MAYBE_TALLY.search(start)):
        raise BadInput(
            f"{path} seems to number its batches or to give a count for each size, where a log has a line "
            f"for each call. {FORMS}"
        )
    return traffic
