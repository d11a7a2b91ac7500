"""`--traffic`: batch sizes from a log, or from a table as people and spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from toolkit.batches import MAX_BATCH
from toolkit.deployment.traffic import Traffic
from toolkit.errors import BadInput
from toolkit.files import read_text

MAX_MEGABYTES = 256
SHARED_CALLS = 1000  # what a table of shares stands for

_TOP = 50  # lines in which a header is looked for
_SEPARATORS = ("\t", ";", ",", "|", ":", " ")
# The surest first: beside "size", "batch" is likely a running number.
_SIZE_NAMES = ("batchsize", "batchsizes", "size", "sizes", "bs", "batch")
_COUNT_NAMES = (
    *("count", "counts", "calls", "requests", "frequency", "freq", "occurrences", "hits", "batches"),
    *("weight", "share", "percent", "percentage"),
)
_IN_A_LOG = [
    re.compile(rf"(?<![a-z0-9])(?<!max[ _-]){key}\s*[\"']?(-?[0-9]+(?:\.[0-9]+)?)", re.IGNORECASE)
    for key in (r"batch[ _-]?size[\"']?\s*[=:]?", r"(?:batch|bs)[\"']?\s*[=:]", "batch of")
]
_NUMBERS = re.compile(r"[\s\"'\[\],;|:%.+-]*[0-9][0-9\s\"'\[\],;|:%.+-]*")
_FORMS = "Give a table with the columns size,count, one size a line, or a log with batch_size=N in its lines."

Line = tuple[int, str]  # its number and its text


@dataclass(frozen=True)
class _Layout:
    start: int  # the first line of data
    separator: str
    width: int
    size: int
    count: int | None


def read_traffic(path: Path) -> Traffic:
    text = read_text(path, "--traffic", MAX_MEGABYTES)
    lines = [
        (number, line)
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t\xa0,;|"-:=+`') and not (line.lstrip().startswith("#") and _is_comment(line))
    ]
    try:
        layout = _by_header(lines) or _by_numbers(lines)
        traffic = _table(path, lines, layout) if layout else _log(path, lines)
    except csv.Error as error:
        raise BadInput(f"{path} cannot be read as a table ({error}). {_FORMS}") from error
    if not traffic.counts:
        raise BadInput(f"{path} holds no batch sizes. {_FORMS}")
    return traffic


def traffic_of_counts(name: str, cells: Sequence[tuple[str, str, str]]) -> Traffic:
    """From (where it stands, size, count). Counts that are not whole are shares."""
    texts = [re.sub(r"[\s'\u2019_]", "", count) for _, _, count in cells]
    # 1.200 is a thousand and more, unless the column shows that it holds fractions.
    grouped = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}(?:\1[0-9]{3})*")
    whole = all(grouped.fullmatch(text) or not re.search("[.,%]", text) for text in texts)
    weights: dict[int, Decimal] = {}
    for (where, size, count), text in zip(cells, texts, strict=True):
        weight = _number(re.sub("[.,]", "", text) if whole else text.removesuffix("%"))
        if weight is None:
            raise BadInput(f"{where}: the count {count!r} is not a number from 0 up. Correct or remove it.")
        if (batch := _size(where, size)) and weight:
            weights[batch] = weights.get(batch, 0) + weight
    total = sum(weights.values())
    if any(weight % 1 for weight in weights.values()) or any("%" in text for text in texts):
        weights = {size: max(SHARED_CALLS * weight / total, Decimal(1)) for size, weight in weights.items()}
    return Traffic(name, {size: round(weights[size]) for size in sorted(weights)})


def _is_comment(line: str) -> bool:
    """Some tools write their header as a comment, and a spreadsheet's #N/A is a broken cell."""
    if re.match(r"\s*#(N/A|[A-Z/0]+[!?])", line):
        return False
    return not any(_column(_cells(line, separator), _SIZE_NAMES) == 0 for separator in _SEPARATORS[:3])


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = re.sub(r"(?i)(batch) (size)", r"\1_\2", line.strip().replace("\t", " "))
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _column(cells: Iterable[str], names: Iterable[str]) -> int | None:
    plain = [re.sub(r"\(.*\)|number of|[\W_]", "", cell.casefold()) for cell in cells]
    return next((plain.index(name) for name in names if name in plain), None)


def _by_header(lines: Sequence[Line]) -> _Layout | None:
    found = []
    for index, (_, line) in enumerate(lines[:_TOP]):
        if _NUMBERS.fullmatch(line):
            break
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            size, below = _column(cells, _SIZE_NAMES), lines[index + 1 : index + 2]
            if size is None or any(re.fullmatch(r"\W*[0-9]+\W*", cell) for cell in cells):
                continue
            layout = _Layout(index + 1, separator, len(cells), size, _column(cells, _COUNT_NAMES))
            fits = all(re.match(r"\W*[0-9]", "".join(_cells(t, separator)[size:][:1])) for _, t in below)
            if fits or layout.count is not None:
                found.append(((layout.count is not None, fits, len(cells)), layout))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _by_numbers(lines: Sequence[Line]) -> _Layout | None:
    """Bare numbers, perhaps under a title: sizes alone, or sizes and counts."""
    numeric = [index for index, (_, line) in enumerate(lines[:_TOP]) if _NUMBERS.fullmatch(line)]
    if not numeric or 2 * len(numeric) <= len(lines[numeric[0] : _TOP]):
        return None
    line = lines[numeric[0]][1].strip()
    separator = next((separator for separator in _SEPARATORS if separator in line), ",")
    cells = _cells(lines[numeric[0]][1], separator)
    used = [index for index, cell in enumerate(cells) if cell]
    return _Layout(numeric[0], separator, len(cells), used[0], used[1] if len(used) == 2 else None)


def _table(path: Path, lines: Sequence[Line], layout: _Layout) -> Traffic:
    header = lines[layout.start - 1][1] if layout.start else ""
    named = _column(_cells(header, layout.separator), _SIZE_NAMES) is not None if header else False
    body = [(f"{path}, line {number}", line) for number, line in lines[layout.start :] if line != header]
    if len(body) == 1 and not named and (layout.width > 2 or "[" in body[0][1]):
        where, line = body[0]
        return _sequence(path, ((where, cell) for cell in re.findall(r"[^\s,;|\[\]]+", line)))
    rows, others = [], Counter[bool]()
    for where, line in body:
        cells = _cells(line, layout.separator) + [""] * layout.width
        if any(cells[layout.width :]):
            raise BadInput(f"{where} has more columns than the lines above it: {line[:80]!r}. {_FORMS}")
        if not any(re.fullmatch(r"(?i)(grand )?totals?:?|sum:?", cell) for cell in cells[: layout.size + 1]):
            rows.append((where, cells[layout.size], "" if layout.count is None else cells[layout.count]))
            others[any(_number(cell) for index, cell in enumerate(cells) if index != layout.size)] += 1
    sizes = [size for _, size, _ in rows]
    repeats = len(set(sizes)) < len(sizes)
    if layout.count is not None and (named or not repeats):
        return traffic_of_counts(path.name, rows)
    # Beside other numbers, sizes are a log's only if they are named and some size comes twice.
    if others[True] and not (named and repeats):
        raise BadInput(
            f"{path} does not say what its columns are. Add the header size,count to a table of counts; "
            "in a log with one call a line, name the column batch_size and keep a size that comes twice."
        )
    return _sequence(path, ((where, size) for where, size, _ in rows))


def _log(path: Path, lines: Sequence[Line]) -> Traffic:
    """The spelling that most lines use; a start-up line may mention a batch size in another."""
    found = (
        [(f"{path}, line {number}", match[1]) for number, line in lines if (match := pattern.search(line))]
        for pattern in _IN_A_LOG
    )
    most = max(found, key=len)
    return _sequence(path, most)


def _sequence(path: Path, cells: Iterable[tuple[str, str]]) -> Traffic:
    return Traffic.of_log(path.name, [size for where, text in cells if (size := _size(where, text))])


def _number(text: str) -> Decimal | None:
    if "," in text and "." in text:  # the later one is the decimal mark
        text = text.replace(min(",.", key=text.rindex), "")
    text = text.replace(",", ".")
    is_number = re.fullmatch(r"\+?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?0?[0-9])?", text)
    return Decimal(text) if is_number else None


def _size(where: str, text: str) -> int:
    """0 for an empty batch, which is no call."""
    size = _number(text.lstrip("'"))
    if size is None or size % 1 or size > MAX_BATCH:
        raise BadInput(
            f"{where}: the batch size {text[:40]!r} is not a whole number from 1 to {MAX_BATCH}. "
            "Correct or remove it."
        )
    return int(size)
