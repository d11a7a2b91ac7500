"""Opening and drawing the files of `wtk soak`, `wtk pipeline` and `wtk doctor`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit.doctor import findings as doctor_findings
from toolkit.doctor import view as doctor_view
from toolkit.doctor.schema import Checkup
from toolkit.package.formats import parse_own_json, read_own_json
from toolkit.pipeline import findings as pipeline_findings
from toolkit.pipeline import view as pipeline_view
from toolkit.pipeline.schema import Sweep
from toolkit.records.reader import MAX_MEGABYTES
from toolkit.records.schema import Study
from toolkit.report.document import Document
from toolkit.soak import findings as soak_findings
from toolkit.soak import view as soak_view
from toolkit.soak.schema import Soak

_KINDS: dict[str, tuple[type[Study], Callable[[Any], Study], Callable[[Any], Document]]] = {
    "soak": (Soak, soak_findings.assess, soak_view.document),
    "pipeline": (Sweep, pipeline_findings.assess, pipeline_view.document),
    "doctor": (Checkup, doctor_findings.assess, doctor_view.document),
}


def assess_study(study: Study) -> tuple[Study, Document]:
    """The study with its summary and findings derived again, and its document."""
    _, assess, document = _KINDS[study.kind]
    return (assessed := assess(study)), document(assessed)


def open_study(path: Path) -> Study | None:
    """None if the file is anything else."""
    content = read_own_json(path) if path.is_file() and path.stat().st_size <= MAX_MEGABYTES << 20 else None
    if not content or (kind := str(content.get("kind"))) not in _KINDS:
        return None
    return parse_own_json(
        path, content, "report", _KINDS[kind][0], f"Copy it again, or run wtk {kind} again."
    )
