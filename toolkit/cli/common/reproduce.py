"""The commands that would make a report again. A report is passed on, so they hold no absolute path."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from toolkit.package.batches import format_batches
from toolkit.package.origins import located
from toolkit.package.sizes import format_sizes
from toolkit.system.privacy import shareable_path

if TYPE_CHECKING:
    from toolkit.package.folder import Package

_PATHS = {"names", "output", "images", "annotations", "weights", "traffic", "profile", "engine", "clip"}


def reproduce(context: typer.Context, package: "Package", batches: Sequence[int]) -> str:
    """The running command, after the export that it builds on if it was given a package."""
    values = dict(context.params)
    if not any(values[name] for name in ("batch", "traffic", "profile")):
        values["batch"] = format_batches(batches)  # the default depends on what the package holds
    lines = [shlex.join(_words(context, values))]
    if Path(values["targets"][0]) == package.folder and package.manifest.sizes:
        lines.insert(0, _export(package))
    return "\n".join(lines).encode(errors="replace").decode()


def restate(context: typer.Context, **settled: object) -> str:
    """The running command, with the `settled` values in place of defaults that depend on the machine."""
    return shlex.join(_words(context, {**context.params, **settled})).encode(errors="replace").decode()


def _words(context: typer.Context, values: Mapping[str, object]) -> list[str]:
    words = ["wtk", str(context.info_name)]
    for option in context.command.params:
        value = values.get(str(option.name))
        if option.param_type_name == "argument":
            words += _shareable(value)
        elif option.name not in ("json", "verbose", "resume") and value != option.default:
            words += _flag(option.opts[0], _shareable(value) if option.name in _PATHS else value)
    return words


def _shareable(paths: object) -> list[str]:
    return [shareable_path(str(each)) for each in (paths if isinstance(paths, list | tuple) else [paths])]


def _export(package: "Package") -> str:
    given = located(package.manifest)
    options = given.model_dump(exclude={"model", "sizes", "are_names_renumbered"})
    recipe = {"size": format_sizes(given.sizes) or None, **options}
    recipe["weights"] = given.weights and shareable_path(given.weights)
    recipe["names"] = "classes.txt" if given.names else None  # a package does not know their file
    words = ["wtk", "export", shareable_path(given.model), "-o", shareable_path(str(package.folder))]
    for name, value in recipe.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        words += _flag(f"--{name.replace('_', '-')}", text)
    if len(package.manifest.precisions) == 1:
        words += ["--precision", *package.manifest.precisions]
    return shlex.join(words)


def _flag(name: str, value: object) -> list[str]:
    if name == "--bgr" and value is False:
        return ["--rgb"]
    if isinstance(value, list | tuple):
        return [word for each in value for word in (name, str(each))]
    return [] if value is None or value is False else [name] if value is True else [name, str(value)]
