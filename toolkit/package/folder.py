"""A package folder: reading it with checks, and changing it without harming anything else."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.package.formats import parse_own_json, read_own_json
from toolkit.package.literals import Precision, Size
from toolkit.package.manifest import Artifact, Manifest, Variant
from toolkit.package.origins import keep_origin, located
from toolkit.package.sizes import format_sizes
from toolkit.system import journal
from toolkit.system.files import refuse_overwrite, sha256

MANIFEST = "manifest.json"
REPORT = "report.json"


@dataclass(frozen=True)
class Package:
    folder: Path
    manifest: Manifest

    @property
    def quoted(self) -> str:
        """The folder as it goes into a suggested command."""
        return shlex.quote(str(self.folder))

    def only(self, *variants: Variant) -> "Package":
        """The package with no other input sizes than these."""
        return Package(self.folder, self.manifest.with_variants(variants))

    def damage(self, artifact: Artifact) -> str | None:
        """How a file differs from the one that wtk wrote, as the end of a sentence."""
        path = self.folder / artifact.file
        if not path.is_file():
            return "is missing"
        size = path.stat().st_size
        if size < artifact.bytes:
            return f"is truncated ({size:,} of {artifact.bytes:,} bytes)"
        return None if sha256(path) == artifact.sha256 else "has changed since wtk wrote it"

    def exported(self, artifact: Artifact) -> Path:
        """The path of a file that `wtk export` wrote, once it is known to be whole."""
        path = self.folder / artifact.file
        if damage := self.damage(artifact):
            model = shlex.quote(located(self.manifest).model)
            raise BadInput(
                f"{path} {damage}. Copy the package again, or export it again: "
                f"wtk export {model} -o {self.quoted}, with the options in its manifest's recipe."
            )
        return path

    def require(self, precision: Precision) -> None:
        if precision not in self.manifest.precisions:
            present = ", ".join(self.manifest.precisions)
            raise BadInput(
                f"{self.folder} has no {precision} graph, only {present}. "
                f"Use precision {present}, or export again with --precision {precision}."
            )

    def onnx(self, variant: Variant, precision: Precision) -> Path:
        self.require(precision)
        graph = variant.graphs[precision]
        if graph.data:
            self.exported(graph.data)
        return self.exported(graph.onnx)


def open_package(folder: Path) -> Package:
    path = folder / MANIFEST
    journal.finish(folder, MANIFEST)
    if not path.is_file():
        cause = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise BadInput(f"{folder} {cause}, so it is not a wtk package. Make one: wtk export MODEL -o FOLDER")
    content = read_own_json(path)
    if content is None:
        raise BadInput(f"{path} is damaged, or wtk did not write it. Export into another folder.")
    remedy = "Copy it again, or export into another folder."
    return Package(folder, parse_own_json(path, content, "package", Manifest, remedy))


def existing_package(folder: Path) -> Package | None:
    journal.finish(folder, MANIFEST)
    return open_package(folder) if (folder / MANIFEST).exists() else None


def file_name(stem: str, ending: str, sizes: Sequence[Size], index: int) -> str:
    """The files of the first input size have no size in their names."""
    return f"{stem}.{format_sizes([sizes[index]])}.{ending}" if index else f"{stem}.{ending}"


def describe(path: Path) -> Artifact:
    return Artifact(file=path.name, sha256=sha256(path), bytes=path.stat().st_size)


def refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    owned = _owned(folder)
    for name in names:
        refuse_overwrite(folder / name, lambda path: path.name in owned, "use another folder")


def _owned(folder: Path) -> set[str]:
    package = existing_package(folder)
    return {artifact.file for artifact in package.manifest.artifacts()} if package else set()


@contextmanager
def editing(folder: Path) -> Iterator[Path]:
    """Hold the package against other writers, and yield a scratch folder on the same disk."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file, and a package is a folder. Choose another name.")
    try:
        with journal.holding(folder, MANIFEST) as staging:
            yield staging
    except Exception as error:
        # Libraries wrap this in errors of their own, which would blame the model.
        if re.search("No space left on device|Disk quota exceeded", str(error)):
            raise BadInput(
                f"The disk ran out of room while changing {folder}, which stays as it was. "
                "Free some there and in the temporary folder, and run this again."
            ) from error
        raise


def commit(folder: Path, manifest: Manifest, staging: Path) -> Package:
    """Make `manifest` the package's, moving in those of its files that are in `staging`."""
    names = {artifact.file for artifact in manifest.artifacts()}
    new = sorted(name for name in names if (staging / name).exists())
    refuse_foreign(folder, new)
    dropped = _owned(folder) - names
    manifest = keep_origin(manifest)
    (staging / MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode())
    journal.change(folder, staging, new, dropped, MANIFEST)
    return Package(folder, manifest)
