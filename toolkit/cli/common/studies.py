"""How `wtk soak`, `wtk pipeline` and `wtk doctor` begin and end."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from toolkit.cli.common import console, options
from toolkit.cli.common.reproduce import restate
from toolkit.errors import BadInput, CheckFailed
from toolkit.package.batches import format_batches
from toolkit.system.files import refuse_overwrite

if TYPE_CHECKING:
    from toolkit.measure.study import StudyPlan
    from toolkit.package.folder import Package
    from toolkit.records.schema import Study
    from toolkit.runtime.choice import Choice


def destination(folder: Path, kind: str) -> Path:
    """The JSON's path, refused now rather than after an hour of measuring."""
    from toolkit.package.formats import read_own_json
    from toolkit.report.writing import refuse_foreign_view

    path = folder / f"{kind}.json"
    nearest = next(each for each in path.absolute().parents if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(f"{nearest} is not a folder that can be written to. Give -o another.")
    refuse_overwrite(
        path, lambda path: (read_own_json(path) or {}).get("kind") == kind, "give -o another folder"
    )
    refuse_foreign_view(path.with_suffix(".html"))
    return path


def make_plan(
    context: typer.Context, package: "Package", choice: "Choice", batches: Sequence[int]
) -> "StudyPlan":
    from toolkit.measure.jobs import RowJob
    from toolkit.measure.study import StudyPlan
    from toolkit.records.schema import RowKey

    given = context.params
    row = RowKey(backend=choice.backend, precision=choice.precision, mode="tuned", device=choice.device)
    return StudyPlan(
        package,
        RowJob(
            folder=package.folder, row=row, batches=tuple(batches), onnx_sha256=package.manifest.onnx_sha256
        ),
        given["images"] and Path(given["images"]),
        destination(Path(given["output"] or package.folder), str(context.info_name)),
        options.patience(given["timeout"]),
        restate(context, backend=choice.backend, precision=choice.precision, batch=format_batches(batches)),
    )


def publish(study: "Study", path: Path | None, json: bool) -> NoReturn:
    from toolkit.cli.common.saved_files import assess_study
    from toolkit.records.reader import save
    from toolkit.report.terminal import render
    from toolkit.report.writing import write_view

    study, document = assess_study(study)
    # Printed first, so that a full disk does not cost the result.
    if json:
        print(study.model_dump_json())
    else:
        console.show(render(document))
    if path:
        save(path, study)
        write_view(path.with_suffix(".html"), "html", document)
        (console.log.info if json else console.show)(f"Page: {path.with_suffix('.html')}\nJSON: {path}")
    if not study.complete and not getattr(study, "failure", None):
        raise typer.Exit(console.INTERRUPTED)
    raise typer.Exit(0 if study.passed else CheckFailed.exit_status)
