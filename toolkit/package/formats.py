"""Reading wtk's own files, in any format up to the newest."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError

from toolkit.errors import BadInput
from toolkit.package.literals import TASK_HEADS
from toolkit.package.precisions import TRAITS
from toolkit.system.record import Record

Kind = Literal["package", "report", "profile"]
NEWEST: dict[Kind, int] = {"package": 2, "report": 2, "profile": 1}

_VALUES_SINCE_2 = {("head", name) for name in ("yolox", *TASK_HEADS)}
_PRECISIONS_SINCE_2 = {name for name, traits in TRAITS.items() if traits.format == 2}
_VALUES_SINCE_2 |= {("precision", name) for name in _PRECISIONS_SINCE_2}

T = TypeVar("T")
R = TypeVar("R", bound=Record)


def require_readable(path: Path, kind: Kind, stated: object) -> None:
    """The one place that compares format numbers."""
    if str(stated) not in map(str, range(1, NEWEST[kind] + 1)):
        known = f"1 to {NEWEST[kind]}" if NEWEST[kind] > 1 else "1"
        raise BadInput(f"{path} has format {stated}; this wtk reads {known}. Upgrade wtk.")


def since_format_2(default: T) -> T:
    """A field that is written only where it differs from `default`, which raises the file's format."""
    return Field(default, exclude_if=lambda value: value == default)


def ignorable(default: T) -> T:
    """As `since_format_2`, but it leaves the format alone: a release that skips it misreads nothing."""
    return Field(default, exclude_if=lambda value: value == default, json_schema_extra={"ignorable": True})


def _lowest_format(value: object) -> int:
    if isinstance(value, tuple) and value and isinstance(value[0], Record):
        return max(map(_lowest_format, value))
    lowest = 1
    for name, field in type(value).model_fields.items() if isinstance(value, Record) else ():
        inner = getattr(value, name)
        is_new = field.exclude_if and not (field.json_schema_extra or field.exclude_if(inner))
        is_new = is_new or (isinstance(inner, str) and (name, inner) in _VALUES_SINCE_2)
        is_new = is_new or (name in ("graphs", "onnx_sha256") and not _PRECISIONS_SINCE_2.isdisjoint(inner))
        lowest = max(lowest, 2 if is_new else _lowest_format(inner))
    return lowest


def in_lowest_format(record: R) -> R:
    """So that an earlier release reads whatever it could have written itself."""
    return record.model_copy(update={"format": _lowest_format(record)})


def read_own_json(path: Path) -> dict[str, Any] | None:
    """The content of a JSON file, if wtk wrote it."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("tool") == "wtk" else None


def parse_own_json(path: Path, content: dict[str, Any], kind: Kind, record: type[R], remedy: str) -> R:
    require_readable(path, kind, content.get("format", 1))
    try:
        return record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"{path} is damaged: {where}{': ' * bool(where)}{cause}. {remedy}") from error
