"""Writing one model's folder into a repository, over nothing but wtk's own unchanged files."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.package.folder import MANIFEST, Package
from toolkit.package.formats import read_own_json
from toolkit.package.manifest import Variant
from toolkit.package.origins import without_folders
from toolkit.package.sizes import format_sizes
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


def write_models(package: Package, plans: Sequence[Serving], repository: Path, name: str) -> list[Path]:
    """A model for each input size, since a Triton model has one shape. The first has the plain name."""
    if repository.exists() and not repository.is_dir():
        raise BadInput(f"-o {repository} is a file, and a repository is a folder. Choose another name.")
    if plans[0].in_python:
        text, files = config.render_python(name, package.manifest, plans[0]), _around_load(package, plans[0])
        return [_write_model(repository / name, text, files, package.manifest.labels)]
    further = [format_sizes([size]) for size in package.manifest.sizes[1:]]
    names = [name, *(f"{name}-{size}" for size in further)]
    by_size = dict(zip(names, package.manifest.sizes, strict=True)) if further else {}
    models = [
        (
            repository / name,
            config.render(name, package.manifest, each, serving, by_size),
            _sources(package, each, serving),
        )
        for name, each, serving in zip(names, package.manifest.variants, plans, strict=True)
    ]
    for target, *_ in models[1:]:  # before the first is replaced
        _refuse_foreign(target)
    return [_write_model(*model, package.manifest.labels) for model in models]


def _write_model(target: Path, text: str, sources: Mapping[str, Path | str], labels: Sequence[str]) -> Path:
    """Each of `sources` is a file to copy, or the text of one."""
    with journal.holding(target.parent, target.name) as scratch:
        _refuse_foreign(target)
        new, old = scratch / "new", scratch / "old"
        for file, source in sources.items():
            (new / "1" / file).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, Path):
                shutil.copyfile(source, new / "1" / file)
            else:
                (new / "1" / file).write_text(source, encoding="utf-8")
        (new / "config.pbtxt").write_text(text)
        if labels:
            lines = (" ".join(label.splitlines()) + "\n" for label in labels)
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


def _sources(package: Package, variant: Variant, serving: Serving) -> dict[str, Path]:
    if serving.engine:
        return {"model.plan": package.folder / serving.engine.plan.file}
    files = {"model.onnx": package.onnx(variant, serving.precision)}
    # The graph refers to its weights by this name.
    data = variant.graphs[serving.precision].data
    return files | ({data.file: package.folder / data.file} if data else {})


def _around_load(package: Package, serving: Serving) -> dict[str, Path | str]:
    """The Python model, and as much of the package as its backend reads."""
    paths = list[Path]()
    for each in package.manifest.variants:
        if engine := each.engine(serving.precision) if serving.backend == "trt" else None:
            parts = engine.plan, engine.cache
            paths += [package.folder / part.file for part in parts if part and not package.damage(part)]
        elif serving.backend == "torch" and each.torch:
            paths.append(package.exported(each.torch))
        else:
            data = each.graphs[serving.precision].data
            paths += [package.onnx(each, serving.precision), *([package.folder / data.file] if data else [])]
    # The stored manifest may be in a format that names the model's folder.
    manifest = package.manifest.model_copy(update={"recipe": without_folders(package.manifest.recipe)})
    return {
        "model.py": Path(__file__).with_name("python_model.py"),
        f"package/{MANIFEST}": manifest.model_dump_json(indent=2),
        **{f"package/{path.name}": path for path in paths},
    }


def _hashes(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if not path.is_dir() and path != folder / _RECORD)
    # Python writes a model's bytecode beside it.
    return {
        path.relative_to(folder).as_posix(): sha256(path)
        for path in files
        if path.parent.name != "__pycache__"
    }


def _refuse_foreign(target: Path) -> None:
    remedy = "give another --name or -o"
    refuse_overwrite(target, lambda path: path.is_dir() and not path.is_symlink(), remedy)
    written = (read_own_json(target / _RECORD) or {}).get("files", {})
    refuse_overwrite(target / _RECORD, lambda _: written, remedy)
    for name, digest in _hashes(target).items():
        if written.get(name) != digest:
            raise BadInput(f"{target / name} is not as wtk wrote it. Move it away, or {remedy}.")
