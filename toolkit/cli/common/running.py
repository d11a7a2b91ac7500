"""What the commands that run one row of a package share: their options, and the choice of that row."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toolkit.cli.common import console, options
from toolkit.errors import BadInput, Unavailable
from toolkit.package.batches import format_batches
from toolkit.package.literals import BACKENDS, PRECISIONS

if TYPE_CHECKING:
    from toolkit.package.folder import Package
    from toolkit.runtime.choice import Choice

Folder = Annotated[Path, Argument(metavar="DIR", help="A package.")]
Backend = Annotated[str | None, Option(metavar="|".join(BACKENDS), help="Default: what toolkit.load picks.")]
Precision = Annotated[
    str | None, Option(metavar="|".join(PRECISIONS), help="Default: what toolkit.load picks.")
]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="Images to run on. Default: five bundled photographs.")
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="DIR", help="For the JSON and the page. Default: the package."),
]


def choose_row(
    package: "Package", backend: str | None, precision: str | None, device: str, batches: Sequence[int]
) -> "Choice":
    """What `toolkit.load` would run, with errors that name the command's flags."""
    from toolkit.runtime.choice import choose, lacks, resolve_device
    from toolkit.runtime.engines import whole_engine

    name = options.optional("--backend", backend, BACKENDS)
    wanted = options.optional("--precision", precision, PRECISIONS)
    where = resolve_device(options.device(device))
    if name and (missing := lacks(name, where)):
        raise Unavailable(f"{missing} Choose another --backend, or another machine.")
    if where == "cpu" and device.lower() == "auto":
        console.log.warning("There is no GPU, so this runs on the CPU.")
    choice = choose(package, name, wanted, where, max(batches, default=None))
    if choice.backend == "trt":
        engines = [whole_engine(package, each, choice.precision) for each in package.manifest.variants]
        built = min((each.batches for each in engines), key=max)
        if choice.max_batch > built[-1]:
            raise BadInput(
                f"The engine takes batches up to {built[-1]}, not {choice.max_batch}. Lower --batch, or run: "
                f"wtk build-engine {package.quoted} --batch {format_batches([*built, *batches])} "
                f"--precision {choice.precision}"
            )
    return choice
