"""Several models or input sizes on the command line: which candidates they make, and how that ends."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.cli.common import console
from toolkit.errors import BadInput, CheckFailed, WtkError
from toolkit.package.literals import Size
from toolkit.package.sizes import format_sizes, parse_sizes

if TYPE_CHECKING:
    from toolkit.compare.contest import Entry
    from toolkit.package.manifest import Recipe
    from toolkit.records.candidates import Contest, Entrant
    from toolkit.records.schema import Report

FOLDER = Path("build", "candidates")
MOST = 64


def parse_sweep(text: str) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(size for part in text.split(",") for size in parse_sizes(part, "--sweep")))


def list_entries(
    targets: Sequence[str],
    sweep: Sequence[Size],
    recipe_of: "Callable[[str], Recipe]",
    auto_size: bool,
    folder: Path,
) -> "list[Entry]":
    from toolkit.compare.contest import Entry
    from toolkit.package.folder import REPORT, existing_package
    from toolkit.records.reader import refuse_foreign_report
    from toolkit.report.writing import PAGE, refuse_foreign_view
    from toolkit.sources.spec import short_name

    if existing_package(folder):
        raise BadInput(f"{folder} is a package, and each candidate gets a folder in -o. Give -o another.")
    refuse_foreign_report(folder / REPORT)
    refuse_foreign_view(folder / PAGE)
    packages = {each: existing_package(Path(each)) for each in targets}
    stems = _distinct(
        {each: Path(each).resolve().name if packages[each] else short_name(each) for each in targets}
    )
    entries = []
    for target, stem in stems.items():
        package = packages[target]
        own = (package.manifest.sizes if package else _fixed_sizes(target)) if sweep else ()
        if own:
            console.log.warning("%s takes only %s, so --sweep leaves it at that.", target, format_sizes(own))
        if package:
            entries.append(Entry(stem, package.folder, folder / stem / REPORT))
            continue
        recipes = {stem: recipe_of(target)}
        if sweep and not own:
            recipes = {f"{stem}-{_label(size)}": recipes[stem].at_sizes([size]) for size in sweep}
        entries += [
            Entry(name, folder / name, folder / name / REPORT, each, auto_size)
            for name, each in recipes.items()
        ]
    name, count = Counter(each.name for each in entries).most_common(1)[0]
    if count > 1:
        raise BadInput(f"Two candidates would be called {name}. Rename one of the models.")
    if len(entries) > MOST:
        raise BadInput(f"That makes {len(entries)} candidates, and the limit is {MOST}. List fewer.")
    return entries


def _distinct(stems: dict[str, str]) -> dict[str, str]:
    """Every run of training ends in a best.pt, so those are told apart by what differs in their paths."""
    names = {}
    for target, stem in stems.items():
        alike = [Path(other).absolute().parts for other, own in stems.items() if own == stem]
        parts = Path(target).absolute().parts
        differing = [part for part in parts if not all(part in each for each in alike)]
        names[target] = "-".join(dict.fromkeys([*differing[-1:], stem])).replace(":", "-")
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


def name_reports(reports: "dict[Path, Report]") -> dict[Path, str]:
    """By the folder that each lies in, or by the file if that has a name of its own."""
    from toolkit.package.folder import REPORT

    places = {file: file.absolute().parent if file.name == REPORT else file.absolute() for file in reports}
    names = _distinct(
        {str(each): each.stem if each.is_file() else each.resolve().name for each in places.values()}
    )
    return {file: names[str(place)] for file, place in places.items()}


def entrant_of(name: str, file: Path, report: "Report") -> "Entrant":
    from toolkit.package.folder import MANIFEST
    from toolkit.records.candidates import Entrant
    from toolkit.system.privacy import shareable_path

    folder = file if file.is_dir() else file.parent
    package = shareable_path(str(folder)) if (folder / MANIFEST).exists() else None
    return Entrant(name=name, package=package, report=report)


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
    from toolkit.analysis.choosing import load_line
    from toolkit.package.folder import REPORT
    from toolkit.records.formatting import clock
    from toolkit.report import contest_view, terminal
    from toolkit.report.writing import PAGE, write_view

    write_view(folder / PAGE, "html", contest_view.document(contest))
    if json:
        print(contest.model_dump_json())
    else:
        files = [
            f"Took {clock(contest.seconds or 0)}.",
            f"Page: {folder / PAGE}",
            f"Raw samples: {folder / REPORT}",
        ]
        # The files hold no absolute path, and the terminal may.
        packages = {each.name: str(each.package) for each in entries}
        line = contest.choice and load_line(contest.choice, packages[contest.choice.name])
        console.show(terminal.render(contest_view.summary(contest.model_copy(update={"load": line}), files)))
    if not contest.complete:
        return console.INTERRUPTED
    has_failure = any(each.failure for each in contest.candidates)
    return CheckFailed.exit_status if has_failure or has_no_answer(contest) else 0


def has_no_answer(contest: "Contest") -> bool:
    """Whether something ruled every candidate out. Times alone were asked for where nothing did."""
    reports = [each.report for each in contest.candidates if each.report]
    was_judged = any(each.verdict.nearest_miss or each.inputs.annotated for each in reports)
    return was_judged and not any(each.is_eligible for each in contest.candidates)
