"""The candidates in the files that `wtk report` is given, and where their packages are."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from toolkit.cli.common.candidates import distinct
from toolkit.errors import BadInput
from toolkit.package.folder import REPORT, Package, existing_package
from toolkit.records.candidates import Contest, Entrant
from toolkit.records.schema import Report
from toolkit.system.privacy import shareable_path

_REPLACED = "Its package was exported again after this was measured. Run wtk compare again."


def entrants_in(files: Mapping[Path, Contest | Report]) -> Iterator[tuple[Path, Entrant, Path | None]]:
    """Each with its file, and with its package if that is at hand."""
    places = {file: file.parent if file.name == REPORT else file for file in files}
    alone = [place for file, place in places.items() if isinstance(files[file], Report)]
    names = distinct({str(each): each.stem if each.is_file() else each.resolve().name for each in alone})
    for file, saved in files.items():
        folder = places[file] if places[file].is_dir() else file.parent
        if isinstance(saved, Contest):
            for each in saved.candidates:
                yield (
                    file,
                    *_located(each, [folder / each.name, Path(each.package or folder)], is_its_own=True),
                )
        else:
            entrant = Entrant(name=names[str(places[file])], report=saved)
            yield file, *_located(entrant, [folder], is_its_own=places[file].is_dir())


def _located(entrant: Entrant, folders: list[Path], is_its_own: bool) -> tuple[Entrant, Path | None]:
    package = next(filter(None, map(_package, folders)), None)
    if not (package and entrant.report):
        return entrant, None
    if package.manifest.onnx_sha256 == entrant.report.model.onnx_sha256:
        return entrant.model_copy(update={"package": shareable_path(str(package.folder))}), package.folder
    return (Entrant(name=entrant.name, failure=_REPLACED) if is_its_own else entrant), None


def _package(folder: Path) -> Package | None:
    with suppress(BadInput):  # a report is of use beside a damaged package too
        return existing_package(folder)
    return None
