"""Saving and opening the studies of `wtk soak`, `wtk pipeline` and `wtk doctor`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.doctor import findings as doctor_findings
from toolkit.doctor import view as doctor_view
from toolkit.doctor.schema import Checkup
from toolkit.errors import BadInput
from toolkit.package.formats import parse_own_json, read_own_json
from toolkit.pipeline import findings as pipeline_findings
from toolkit.pipeline import view as pipeline_view
from toolkit.pipeline.schema import Sweep
from toolkit.records.reader import MAX_MEGABYTES
from toolkit.records.schema import FORMAT, Study
from toolkit.report.document import Sheet
from toolkit.soak import findings as soak_findings
from toolkit.soak import view as soak_view
from toolkit.soak.schema import Soak
from toolkit.system.files import write_atomic


@dataclass(frozen=True)
class _Kind:
    record: type[Study]
    assess: Callable[[Any], Study]
    sheet: Callable[[Any], Sheet]


_KINDS = {
    "soak": _Kind(Soak, soak_findings.assess, soak_view.sheet),
    "pipeline": _Kind(Sweep, pipeline_findings.assess, pipeline_view.sheet),
    "doctor": _Kind(Checkup, doctor_findings.assess, doctor_view.sheet),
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
