"""Batch sizes from a table, as people and spreadsheets save it."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from toolkit.deployment.cells import FORMS, bad_size, number, size_of, traffic_of_counts
from toolkit.deployment.traffic import Traffic
from toolkit.errors import BadInput

_TOP = 50  # lines that decide the layout
_SEPARATORS = ("\t", ";", ",", "|", ":", " ")
_SIZE_NAMES = ("batchsize", "batchsizes", "size", "sizes", "bs", "batch")
_TALLY_NAMES = ("count", "counts", "calls", "frequency", "freq", "occurrences", "cnt", "invocations")
# These could also be a fact about one call.
_COUNT_NAMES = (
    *_TALLY_NAMES,
    "requests",
    "hits",
    "batches",
    "weight",
    "share",
    "percent",
    "percentage",
    "n",
    "total",
)
# Not retry_count or detection_count, which are about one call.
_TALLY = re.compile(
    "countof.*|(total|call|request|batch|infer|inference|exec|execution|row|record)(count|calls)"
)
_NUMBERS = re.compile(r"[\s\"',;|:%.+-]*[0-9][0-9\s\"',;|:%.+-]*")
_DATE = re.compile(r"\W*[0-9]+[-.][0-9]{1,2}[-.][0-9]")
# A total, or the footer of a database's answer.
_CLOSING = re.compile(r"\W*((grand )?total(s|e)?|sum(me)?|gesamt\w*|[0-9]+ rows?( in set)?)\b", re.IGNORECASE)

Line = tuple[int, str]  # its number and its text


@dataclass(frozen=True)
class _Layout:
    start: int  # the number of the first line of data
    separator: str
    width: int
    size: int
    count: int | None
    header: str = ""


def read_table(path: Path, text: str) -> Traffic | None:
    """None if the text is no table."""
    top = list(islice(_lines(text), _TOP))
    layout = _by_header(top) or _by_numbers(top)
    if layout is None:
        return None
    names = _names(_cells(layout.header, layout.separator))
    if {"size", "batch"} <= set(names) and "batchsize" not in names:
        raise BadInput(
            f"{path} has the columns size and batch. Name the one with the batch sizes batch_size."
        )
    rows = _rows(path, text, layout)
    if not layout.header and layout.width > 2 and top[-1][0] == layout.start:
        line, cells = next(rows)
        return _calls(path, ((line, cell) for cell in cells if cell))
    if layout.count is not None and not layout.header:
        above = [_names(_cells(each, layout.separator)) for line, each in top if line < layout.start]
        if above and len(above[-1]) == layout.width and above[-1][layout.size] in _COUNT_NAMES:
            raise _unclear(path)
        pairs = [(line, cells[layout.size], cells[layout.count]) for line, cells in rows]
        return unnamed_pairs(path, pairs, layout.separator == " ")
    return read_rows(path, names, layout.size, layout.count, rows)


def read_records(path: Path, records: Sequence[tuple[int, Mapping[str, object]]]) -> Traffic | None:
    """JSON objects with their lines, as the rows of a table. None unless each has a batch size."""
    keys = list(dict.fromkeys(key for _, record in records[:_TOP] for key in record))
    names = _names(keys)
    size = _column(names, _SIZE_NAMES)
    if size is None or not all(isinstance(record.get(keys[size]), str) for _, record in records):
        return None
    if {"size", "batch"} <= set(names) and "batchsize" not in names:
        return None
    rows = ((line, [str(record.get(key, "")) for key in keys]) for line, record in records)
    return read_rows(path, names, size, _column(names, _COUNT_NAMES), rows)


def read_rows(
    path: Path, names: Sequence[str], size: int, count: int | None, rows: Iterator[tuple[int, list[str]]]
) -> Traffic:
    if count is not None:
        counted = [(line, cells[size], cells[count]) for line, cells in rows]
        if len({each for _, each, _ in counted}) < len(counted) and names[count] not in _TALLY_NAMES:
            raise _unclear(path)
        return traffic_of_counts(path, counted)
    first = list(islice(rows, _TOP))
    traffic = _calls(path, ((line, cells[size]) for line, cells in chain(first, rows)))
    others = any(
        number(cell) or cell[:1] == "{" for _, cells in first for at, cell in enumerate(cells) if at != size
    )
    # Beside other numbers, sizes are a log's only if they are named and some size comes twice.
    if others and not (any(names) and traffic.calls > len(traffic.counts)):
        raise _unclear(path)
    return traffic


def unnamed_pairs(path: Path, pairs: Sequence[tuple[int, str, str]], is_spaced: bool = False) -> Traffic:
    """Sizes and counts, unless they could be two calls, or counts and sizes as `uniq -c` writes them."""
    first, second = [number(pair[1]) or 0 for pair in pairs], [number(pair[2]) or 0 for pair in pairs]
    could_be_sizes = all(size_of(pair[2]) for pair in pairs)
    is_doubtful = is_spaced or len(pairs) == 1 or max(first, default=0) > max(second, default=0)
    if len(set(first)) < len(first) or (pairs and could_be_sizes and is_doubtful):
        raise _unclear(path)
    return traffic_of_counts(path, pairs)


def _unclear(path: Path) -> BadInput:
    return BadInput(
        f"{path} does not say what its columns are, and could mean two things. For counts, put size,count or "
        "count,size on the first line, and then lines such as 1,900. For a log, "
        "write one batch size on each line."
    )


def _lines(text: str) -> Iterator[Line]:
    for count, match in enumerate(re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text), 1):
        line = match[1]
        if line.strip(' \t\xa0,;|"-:=+`') and not ("#" in line and _is_comment(line)):
            yield count, line


def _is_comment(line: str) -> bool:
    """Some tools write their header as a comment, and a spreadsheet's #N/A is a broken cell."""
    if not re.match(r"\s*#(?!N/A|[A-Z/0]+[!?])", line):
        return False
    return not any(_names(_cells(line, separator))[0] in _SIZE_NAMES for separator in _SEPARATORS[:3])


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.sub(r"(?i)(batch) (size)", r"\1_\2", line).split()
    quoted = '"' in line
    cells = (
        next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if quoted
        else line.split(separator)
    )
    return [cell.strip() for cell in cells]


def _names(cells: Iterable[str]) -> list[str]:
    plain = (re.sub(r"\(.*\)|^(number of|num_|n_)|[\W_]", "", cell.casefold()) for cell in cells)
    return ["count" if _TALLY.fullmatch(name) else name for name in plain]


def _column(names: Sequence[str], wanted: Iterable[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def _by_header(top: Sequence[Line]) -> _Layout | None:
    found = []
    for index, (line, text) in enumerate(top):
        for separator in _SEPARATORS:
            names = _names(_cells(text, separator))
            size, count = _column(names, _SIZE_NAMES), _column(names, _COUNT_NAMES)
            if size is None or any(name.isdigit() for name in names):
                continue
            # A line of units under the header has no digit.
            units = [at for at, each in top[index + 1 : index + 2] if not re.search("[0-9]", each)]
            below = [_cells(each, separator) for _, each in top[index + 1 + len(units) :][:1]]
            fits = all(len(cells) == len(names) and number(cells[size]) is not None for cells in below)
            # Words between spaces are more often a sentence than a header.
            if fits or (count is not None and separator != " "):
                layout = _Layout(max([line, *units]) + 1, separator, len(names), size, count, text)
                found.append(((count is not None, fits, len(names), not units), layout))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _by_numbers(top: Sequence[Line]) -> _Layout | None:
    """Bare numbers, perhaps under a title: sizes alone, or sizes and counts."""
    numeric = [at for at, (_, text) in enumerate(top) if _NUMBERS.fullmatch(text) and not _DATE.match(text)]
    if not numeric or 2 * len(numeric) <= len(top) - numeric[0]:
        return None
    line, text = top[numeric[0]]
    separator = next((separator for separator in _SEPARATORS if separator in text.strip()), ",")
    cells = _cells(text, separator)
    used = [at for at, cell in enumerate(cells) if cell]
    return _Layout(line, separator, len(cells), used[0], used[1] if len(used) == 2 else None)


def _rows(path: Path, text: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    for line, content in _lines(text):
        if line >= layout.start and content != layout.header and not _CLOSING.match(content):
            cells = _cells(content, layout.separator)
            if any(cells[layout.width :]):
                raise BadInput(
                    f"{path}, line {line} has more columns than those above it: {content[:80]!r}. {FORMS}"
                )
            yield line, cells + [""] * (layout.width - len(cells))


def _calls(path: Path, cells: Iterable[tuple[int, str]]) -> Traffic:
    sizes = []
    for line, text in cells:
        if (size := size_of(text)) is None:
            raise bad_size(path, line, text)
        if size:
            sizes.append(size)
    return Traffic.of_log(path.name, sizes)
