"""Reading wtk's own files, in any format up to the newest. Only the newest is written."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from toolkit.errors import BadInput
from toolkit.package.upgrades import upgrade_manifest, upgrade_report
from toolkit.system.record import Record

FileKind = Literal["package", "report", "profile"]
NEWEST: dict[FileKind, int] = {"package": 3, "report": 3, "profile": 1}
_UPGRADES = {"package": upgrade_manifest, "report": upgrade_report}

R = TypeVar("R", bound=Record)


def require_readable(path: Path, kind: FileKind, stated: object) -> None:
    """The one place that compares format numbers."""
    if str(stated) not in map(str, range(1, NEWEST[kind] + 1)):
        known = f"1 to {NEWEST[kind]}" if NEWEST[kind] > 1 else "1"
        raise BadInput(f"{path} has format {stated}; this wtk reads {known}. Upgrade wtk.")


def read_own_json(path: Path) -> dict[str, Any] | None:
    """The content of a JSON file, if wtk wrote it."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("tool") == "wtk" else None


def parse_own_json(path: Path, content: dict[str, Any], kind: FileKind, record: type[R], remedy: str) -> R:
    require_readable(path, kind, stated := content.get("format", 1))
    if int(stated) < NEWEST[kind]:
        content = _UPGRADES[kind](content) | {"format": NEWEST[kind]}
    try:
        return record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"{path} is damaged: {where}{': ' * bool(where)}{cause}. {remedy}") from error
