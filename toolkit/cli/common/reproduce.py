"""The commands that would make a report again."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from toolkit.package.batches import format_batches
from toolkit.package.sizes import format_sizes

if TYPE_CHECKING:
    from toolkit.package.folder import Package


def reproduce(context: typer.Context, package: "Package", batches: Sequence[int]) -> str:
    """The running command, after the export that it builds on if it was given a package."""
    values = dict(context.params)
    if not any(values[name] for name in ("batch", "traffic", "profile")):
        values["batch"] = format_batches(batches)  # the default depends on what the package holds
    words = _words(context, values)
    lines = [shlex.join(words)]
    if (
        Path(words[2]) == package.folder
        and package.manifest.canvas
        and words[2] != package.manifest.recipe.model
    ):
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
            words.append(str(value))
        elif option.name not in ("json", "verbose", "resume") and value != option.default:
            words += _flag(option.opts[0], value)
    return words


def _export(package: "Package") -> str:
    recipe = package.manifest.recipe.model_dump(exclude={"further_sizes"})
    recipe["size"] = format_sizes(package.manifest.recipe.sizes) or None
    words = ["wtk", "export", recipe.pop("model"), "-o", str(package.folder)]
    for name, value in recipe.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        words += _flag(f"--{name.replace('_', '-')}", text)
    if len(package.manifest.graphs) == 1:
        words += ["--precision", *package.manifest.graphs]
    return shlex.join(words)


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return [word for each in value for word in (name, str(each))]
    return [] if value is None or value is False else [name] if value is True else [name, str(value)]
