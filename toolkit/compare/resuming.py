"""`--resume`: which rows of an earlier report still stand."""

import logging
from collections.abc import Sequence
from pathlib import Path

from toolkit.compare.given.ports import GivenEngine
from toolkit.compare.reference_worker import NO_REFERENCE
from toolkit.errors import BadInput
from toolkit.package.folder import Package
from toolkit.records.formatting import counted
from toolkit.records.reader import read_report
from toolkit.records.schema import Report, Row, RowKey, WorstImage
from toolkit.runtime.engines import staleness
from toolkit.system.record import Record

log = logging.getLogger(__name__)


def resumable(
    path: Path, new: Report, package: Package, wanted: Sequence[RowKey], given: Sequence[GivenEngine] = ()
) -> Report | None:
    """The report at `path`, with only those of the `wanted` rows that `new` would measure in the same way."""
    if not path.exists():
        log.info("There is no %s to resume, so everything is measured.", path)
        return None
    try:
        old = read_report(path)
    except BadInput as error:
        log.warning("Nothing can be resumed, so everything is measured. %s", error)
        return None
    if changes := _changes(old, new):
        log.warning("Everything is measured again, since this differs from %s: %s.", path, "; ".join(changes))
        return None
    rows = _with_their_leaders(
        [row for row in old.measured if row.key in wanted and _has_same_engines(row, package, given)]
    )
    log.info("Resuming with %s of %d from %s.", counted(len(rows), "configuration"), len(wanted), path)
    pictures = tuple(each for each in old.pictures if any(row.key == each.row for row in rows))
    return old.model_copy(update={"rows": rows, "pictures": pictures, "command": new.command})


def _with_their_leaders(rows: Sequence[Row]) -> tuple[Row, ...]:
    """A row that was cut short may win once the row that beat it is gone."""
    present = {None, *(row.key for row in rows)}
    kept = tuple(row for row in rows if row.beaten_by in present)
    return kept if len(kept) == len(rows) else _with_their_leaders(kept)


def _changes(old: Report, new: Report) -> list[str]:
    if old.machines or not old.steps:
        return ["it is from --ray" if old.machines else "it does not record its steps"]
    if old.inputs.reference == NO_REFERENCE:
        return ["its reference failed"]
    images = [(each.inputs.sha256, each.inputs.annotations_sha256) for each in (old, new)]
    return [
        *_differences("the model", old.model, new.model),
        *(
            name
            for name, was, now in zip(("the images", "the annotations"), *images, strict=True)
            if was != now
        ),
        *_differences("the settings", old.settings, new.settings),
        *_differences("the machine", old.environment, new.environment),
    ]


def _differences(what: str, old: Record, new: Record) -> list[str]:
    names = [name.replace("_", " ") for name, value in old if value != getattr(new, name)]
    return [f"{what} ({', '.join(names)})"] if names else []


def _has_same_engines(row: Row, package: Package, given: Sequence[GivenEngine]) -> bool:
    """A partial row's engine may have been kept aside, and then it names none."""
    if row.mode == "given":
        return row.engines_sha256 == tuple(each.sha256 for each in given if each.name == row.engine)
    if row.backend != "trt" or (row.partial and not row.engines_sha256):
        return True
    variants = [
        each
        for each in package.manifest.variants
        if not each.canvas or row.only_size in (None, each.canvas.size)
    ]
    engines = [(each, each.engine(row.precision, row.mode)) for each in variants]
    whole = [
        engine.plan.sha256 for each, engine in engines if engine and not staleness(package, each, engine)
    ]
    return tuple(whole) == row.engines_sha256


def with_earlier(
    pictures: Sequence[WorstImage], earlier: Sequence[WorstImage], most: int
) -> tuple[WorstImage, ...]:
    """A saved picture has only its boxes to tell how bad it is."""
    if not earlier:
        return tuple(pictures)
    worst: dict[str, WorstImage] = {}
    for each in sorted(
        [*pictures, *earlier], key=lambda one: -sum(not b.paired for b in one.found + one.reference)
    ):
        worst.setdefault(each.name, each)
    return tuple(worst.values())[:most]
