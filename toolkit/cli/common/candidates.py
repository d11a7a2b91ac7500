"""Several models or input sizes on the command line: which candidates they make, and how that ends."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.cli.common import console
from toolkit.errors import BadInput, CheckFailed, WtkError, did_you_mean
from toolkit.package.literals import BACKENDS, MODES, PRECISIONS, Size
from toolkit.package.sizes import format_sizes, parse_sizes
from toolkit.system.privacy import without_home

if TYPE_CHECKING:
    from toolkit.compare.contest import Entry
    from toolkit.package.folder import Package
    from toolkit.package.manifest import Recipe
    from toolkit.records.candidates import Contest

FOLDER = Path("build", "candidates")
MOST = 64


def parse_sweep(text: str) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(size for part in text.split(",") for size in parse_sizes(part, "--sweep")))


def refuse_slips(targets: Sequence[str]) -> None:
    """Words that were not meant as models. Among several, each would fail only after the others had run."""
    from toolkit.images.finding import SUFFIXES
    from toolkit.package.folder import MANIFEST

    for target in targets:
        path = Path(target)
        if path.is_dir():
            is_model = (path / MANIFEST).exists() or (path / "config.json").exists()
            if not is_model and any(each.suffix.lower() in SUFFIXES for each in path.iterdir()):
                raise BadInput(f"{target} is a folder of images, not a model. Write --images {target}.")
        elif not path.exists():
            if target.lower() in (*BACKENDS, *PRECISIONS, *MODES) or target.isdecimal():
                raise BadInput(f"{target} is not a model. Join a flag's values with commas, as in ort,trt.")
            if path.parent == FOLDER.parent and ":" not in target and not path.suffix:  # no name on the hub
                near = did_you_mean(target, [str(each.parent) for each in path.parent.glob(f"*/{MANIFEST}")])
                raise BadInput(f"{target} does not exist.{near} Name a package that wtk export wrote.")


def refuse_folder(folder: Path) -> None:
    from toolkit.package.folder import REPORT, existing_package
    from toolkit.records.reader import refuse_foreign_report
    from toolkit.report.writing import PAGE, refuse_foreign_view

    if folder.is_file() or existing_package(folder):
        kind = "file" if folder.is_file() else "package"
        raise BadInput(f"{folder} is a {kind}, and each candidate gets a folder in -o. Give -o another.")
    refuse_foreign_report(folder / REPORT)
    refuse_foreign_view(folder / PAGE)


def tile_entries(
    package: "Package", sizes: Sequence[Size], overlap: float, images: Sequence[Path], folder: Path
) -> "list[Entry]":
    """The whole picture, and each tile size. Without `sizes`, a few that suit the median image."""
    from toolkit.compare.contest import Entry
    from toolkit.images.decoding import upright_size
    from toolkit.images.tiling import sizes_to_try
    from toolkit.package.folder import REPORT
    from toolkit.records.schema import Tiles

    width, height = sorted(map(upright_size, images), key=math.prod)[len(images) // 2]
    inputs = package.manifest.sizes
    if not (sizes := sizes or (sizes_to_try(width, height, inputs, overlap) if inputs else ())):
        raise BadInput(f"Images of {width} by {height} pixels are too small for --tile auto. Drop it.")
    named = {"whole-picture": None} | {f"tile-{_label(size)}": size for size in sizes}
    return [
        Entry(name, package.folder, folder / name / REPORT, tiles=Tiles(size=size, overlap=overlap))
        for name, size in named.items()
    ]


def list_entries(
    targets: Sequence[str],
    sweep: Sequence[Size],
    recipe_of: "Callable[[str], Recipe]",
    auto_size: bool,
    folder: Path,
) -> "list[Entry]":
    refuse_folder(folder)
    stems = distinct({each: _stem(each) for each in targets})
    entries = [
        each for target, stem in stems.items() for each in _entries(target, stem, sweep, recipe_of, folder)
    ]
    name, count = Counter(each.name for each in entries).most_common(1)[0]
    if count > 1:
        raise BadInput(f"Two candidates would be called {name}. Rename one of the models.")
    if len(entries) > MOST:
        raise BadInput(f"That makes {len(entries)} candidates, and the limit is {MOST}. List fewer.")
    if failure := all(each.failure for each in entries) and entries[0].failure:
        raise failure
    return [replace(each, auto_size=auto_size) for each in entries]


def _entries(
    target: str, stem: str, sweep: Sequence[Size], recipe_of: "Callable[[str], Recipe]", folder: Path
) -> "list[Entry]":
    from toolkit.compare.contest import Entry
    from toolkit.package.folder import REPORT, existing_package

    try:
        package = existing_package(Path(target))
        recipes = {} if package else {stem: recipe_of(target)}
    except BadInput as error:
        console.log.warning("%s", error)  # now, while Ctrl-C still costs nothing
        return [Entry(stem, folder / stem, folder / stem / REPORT, failure=error)]
    if own := (package.manifest.sizes if package else _fixed_sizes(target)) if sweep else ():
        console.log.warning("%s takes only %s, so --sweep leaves it at that.", target, format_sizes(own))
    if package:  # which keeps its own report
        is_inside = (folder / stem).resolve() == package.folder.resolve()
        return [Entry(stem, package.folder, folder / (f"{stem}.report" if is_inside else stem) / REPORT)]
    if sweep and not own:
        recipes = {f"{stem}-{_label(size)}": recipes[stem].at_sizes([size]) for size in sweep}
    return [Entry(name, folder / name, folder / name / REPORT, each) for name, each in recipes.items()]


def _stem(target: str) -> str:
    from toolkit.sources.spec import short_name

    with suppress(BadInput):
        return short_name(target)
    return Path(target).resolve().name if Path(target).is_dir() else Path(target).stem


def distinct(stems: dict[str, str]) -> dict[str, str]:
    """Every run of training ends in a best.pt, so those are told apart by what differs in their paths."""
    paths = {each: Path(without_home(os.path.abspath(each))).parts for each in stems}  # noqa: PTH100
    names = {}
    for target, stem in stems.items():
        alike = [paths[other] for other, own in stems.items() if own == stem]
        differing = [
            part
            for part in paths[target]
            if part not in ("/", "~") and not all(part in each for each in alike)
        ]
        names[target] = "-".join(dict.fromkeys([*differing, stem])).replace(":", "-")
    return names


def _label(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else format_sizes([size])


def _fixed_sizes(target: str) -> tuple[Size, ...]:
    if Path(target).suffix.lower() != ".onnx":
        return ()
    from toolkit.sources.onnx_file import network_graph

    with suppress(WtkError):  # its export will say why
        return tuple(filter(None, [network_graph(Path(target))[1].size]))
    return ()


def follow(saving: "Iterable[Contest]") -> "Contest":
    """The last result, after Ctrl-C too."""
    contest = None
    try:
        for each in saving:
            contest = each
    except KeyboardInterrupt:
        if contest is None:
            raise
    assert contest
    return contest


def finish(contest: "Contest", entries: "Sequence[Entry]", folder: Path, json: bool) -> int:
    from toolkit.compare.contest import previews_of
    from toolkit.package.folder import REPORT
    from toolkit.records.formatting import clock
    from toolkit.report import contest_view, terminal
    from toolkit.report.writing import PAGE, refuse_foreign_view, write_view

    write_view(folder / PAGE, "html", contest_view.document(contest))
    for page in (each.report.with_name(PAGE) for each in entries):
        with suppress(BadInput, OSError):  # one that an earlier run left there would give other figures
            refuse_foreign_view(page)
            page.unlink()
    if json:
        print(contest.model_dump_json())
    else:
        files = [
            f"Took {clock(contest.seconds or 0)}.",
            f"Page: {folder / PAGE}",
            f"Raw samples: {folder / REPORT}",
        ]
        if (previews := previews_of(folder)).exists():
            files.append(f"Look in {previews} to see that the boxes are right.")
        packages = {each.name: each.package for each in entries}
        console.show(terminal.render(contest_view.summary(as_typed(contest, packages), files)))
    if not contest.complete:
        return console.INTERRUPTED
    has_failure = any(each.failure for each in contest.candidates)
    return CheckFailed.exit_status if has_failure or has_no_answer(contest) else 0


def as_typed(contest: "Contest", packages: dict[str, Path]) -> "Contest":
    """With a line that loads the choice from here. Files hold no absolute path, and the terminal may."""
    from toolkit.analysis.choosing import load_line

    if (chosen := contest.choice) is None:
        return contest
    if chosen.name not in packages:
        caveat = "Its package is not beside its report, so put that folder in place of PACKAGE."
        return contest.model_copy(
            update={"load": load_line(chosen, "PACKAGE"), "caveats": (*contest.caveats, caveat)}
        )
    return contest.model_copy(update={"load": load_line(chosen, str(packages[chosen.name]))})


def has_no_answer(contest: "Contest") -> bool:
    """Whether something ruled every candidate out. Times alone were asked for where nothing did."""
    reports = [each.report for each in contest.candidates if each.report]
    was_judged = any(each.verdict.nearest_miss or each.inputs.annotated for each in reports)
    return was_judged and not any(each.is_eligible for each in contest.candidates)
