"""Opening any file that `wtk report` takes, and drawing those of `wtk soak`, `pipeline` and `doctor`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit.analysis.assessment import reassess
from toolkit.doctor import findings as doctor_findings
from toolkit.doctor import view as doctor_view
from toolkit.doctor.schema import Checkup
from toolkit.package.formats import parse_own_json
from toolkit.pipeline import findings as pipeline_findings
from toolkit.pipeline import view as pipeline_view
from toolkit.pipeline.schema import Sweep
from toolkit.records.candidates import Contest
from toolkit.records.reader import contest_of, read_saved, report_of
from toolkit.records.schema import Report, Study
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


def open_saved(path: Path) -> Report | Contest | Study:
    path, content = read_saved(path)
    kind = str(content.get("kind"))
    if kind in _KINDS:
        remedy = f"Copy it again, or run wtk {kind} again."
        return parse_own_json(path, content, "report", _KINDS[kind][0], remedy)
    return contest_of(path, content) if kind == "candidates" else reassess(report_of(path, content))
