"""Saving and opening the studies of `wtk soak`, `wtk pipeline` and `wtk doctor`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.errors import BadInput
from toolkit.files import write_atomic
from toolkit.package import parse_own_json, read_own_json
from toolkit.report import doctor, pipeline, soak
from toolkit.report.reading import MAX_MEGABYTES
from toolkit.report.schema import FORMAT, Study
from toolkit.report.sheet import Sheet


@dataclass(frozen=True)
class _Kind:
    record: type[Study]
    assess: Callable[[Any], Study]
    sheet: Callable[[Any], Sheet]


_KINDS = {
    "soak": _Kind(soak.Soak, soak.assess, soak.sheet),
    "pipeline": _Kind(pipeline.Sweep, pipeline.assess, pipeline.sheet),
    "doctor": _Kind(doctor.Checkup, doctor.assess, doctor.sheet),
}


def as_sheet(study: Study) -> Sheet:
    """With the summary and the findings derived afresh."""
    kind = _KINDS[study.kind]
    return kind.sheet(kind.assess(study))


def save_study(path: Path, study: Study) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, study.model_dump_json().encode())


def open_study(path: Path) -> Study | None:
    """None if the file is anything else."""
    content = read_own_json(path) if path.is_file() and path.stat().st_size <= MAX_MEGABYTES << 20 else None
    if not content or (kind := str(content.get("kind"))) not in _KINDS:
        return None
    return parse_own_json(
        path, content, _KINDS[kind].record, FORMAT, f"Copy it again, or run wtk {kind} again."
    )


def refuse_foreign_study(path: Path, kind: str) -> None:
    if (path.exists() or path.is_symlink()) and (read_own_json(path) or {}).get("kind") != kind:
        raise BadInput(
            f"{path} exists and wtk {kind} did not make it. Move it away, or give -o another folder."
        )
