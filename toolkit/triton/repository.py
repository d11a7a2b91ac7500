"""Writing one model's folder into a repository, over nothing but wtk's own unchanged files."""

import json
import re
import shutil
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.package.folder import Package
from toolkit.package.formats import read_own_json
from toolkit.system import journal
from toolkit.system.files import refuse_overwrite, sha256
from toolkit.triton import config
from toolkit.triton.serving import Serving

_RECORD = "wtk.json"


def model_name(given: str | None, package: Package) -> str:
    if given is None:
        return re.sub(r"[^A-Za-z0-9_.-]+", "_", package.folder.resolve().name).strip("._-")[:100] or "model"
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", given):
        raise BadInput(f"--name {given!r} does not suit a folder and a URL. Use letters, digits, _, . and -.")
    return given


def write_model(package: Package, serving: Serving, repository: Path, name: str) -> Path:
    target, manifest = repository / name, package.manifest
    if repository.exists() and not repository.is_dir():
        raise BadInput(f"-o {repository} is a file, and a repository is a folder. Choose another name.")
    text, sources = config.render(name, manifest, serving), _sources(package, serving)
    with journal.holding(repository, name) as scratch:
        _refuse_foreign(target)
        new, old = scratch / "new", scratch / "old"
        (new / "1").mkdir(parents=True)
        for file, source in sources.items():
            shutil.copyfile(source, new / "1" / file)
        (new / "config.pbtxt").write_text(text)
        if manifest.labels:
            lines = (" ".join(label.splitlines()) + "\n" for label in manifest.labels)
            (new / config.LABELS).write_text("".join(lines), encoding="utf-8")
        (new / _RECORD).write_text(json.dumps({"tool": "wtk", "files": _hashes(new)}, indent=2))
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
    return target


def _sources(package: Package, serving: Serving) -> dict[str, Path]:
    if serving.engine:
        return {"model.plan": package.folder / serving.engine.plan.file}
    files = {"model.onnx": package.onnx(serving.precision)}
    # The graph refers to its weights by this name.
    data = package.manifest.graphs[serving.precision].data
    return files | ({data.file: package.folder / data.file} if data else {})


def _hashes(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if not path.is_dir() and path != folder / _RECORD)
    return {path.relative_to(folder).as_posix(): sha256(path) for path in files}


def _refuse_foreign(target: Path) -> None:
    remedy = "give another --name or -o"
    refuse_overwrite(target, lambda path: path.is_dir() and not path.is_symlink(), remedy)
    written = (read_own_json(target / _RECORD) or {}).get("files", {})
    refuse_overwrite(target / _RECORD, lambda _: written, remedy)
    for name, digest in _hashes(target).items():
        if written.get(name) != digest:
            raise BadInput(f"{target / name} is not as wtk wrote it. Move it away, or {remedy}.")
