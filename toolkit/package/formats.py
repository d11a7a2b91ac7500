"""Reading wtk's own JSON files, in any format up to the newest."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from toolkit.errors import BadInput
from toolkit.system.record import Record

R = TypeVar("R", bound=Record)


def read_own_json(path: Path) -> dict | None:
    """The content of a JSON file, if wtk wrote it."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) and content.get("tool") == "wtk" else None


def parse_own_json(path: Path, content: dict, record: type[R], newest: int, remedy: str) -> R:
    """The record that a file holds, unless it is damaged or its format is past `newest`."""
    if isinstance(content.get("format"), int) and content["format"] > newest:
        raise BadInput(f"{path} has format {content['format']}; this wtk reads {newest}. Upgrade wtk.")
    try:
        return record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadInput(f"{path} is damaged: {where}: {first['msg']}. {remedy}") from error
