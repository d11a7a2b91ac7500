import json as jsonlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from toolkit.cli.common import candidates, console, deployment, options
from toolkit.deployment import units
from toolkit.errors import BadInput, CheckFailed
from toolkit.package.batches import format_batches

if TYPE_CHECKING:
    from toolkit.analysis.gate import Gate
    from toolkit.records.candidates import Contest
    from toolkit.records.schema import Report
    from toolkit.report.document import Document

_KINDS = {"html": "html", "htm": "html", "md": "md", "markdown": "md", "csv": "csv"}


def command(
    files: Annotated[list[Path], Argument(metavar="REPORT...", help="report.json files, or their folders.")],
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", metavar="FILE", help="Write a .html, .md or .csv file. May be repeated."),
    ] = None,
    form: Annotated[
        str | None, Option("--format", metavar="html|md|csv", help="Print this form, or write it to -o.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="OLD.json", help="Exit 1 on a regression against this report.")
    ] = None,
    max_slowdown: Annotated[
        str | None, Option(metavar="SHARE", help="What --baseline lets pass. Default: 10%.")
    ] = None,
    profile: deployment.ProfileName = None,
    p99: deployment.P99 = None,
    cold_start: deployment.ColdStart = None,
    max_memory: deployment.MaxMemory = None,
    min_matched: deployment.MinMatched = None,
    max_map_drop: deployment.MaxMapDrop = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
    price: options.Prices = None,
    min_map: deployment.MinMap = None,
) -> None:
    """Redraw saved reports, or check them for regressions.

    It also sets several side by side, and judges them by other budgets.
    """
    with console.explaining(verbose):
        from toolkit.analysis import cost, fleet, gate, rivals
        from toolkit.analysis.assessment import open_report, outdated
        from toolkit.analysis.budgets import has_budgets
        from toolkit.cli.common.saved_files import assess_study, open_saved
        from toolkit.records.candidates import Contest
        from toolkit.records.schema import Report, Study
        from toolkit.report import comparison, writing

        kind = _KINDS[options.choice("--format", form, tuple(_KINDS))] if form else None
        if kind and json and not output:
            raise BadInput("--format and --json both want standard output. Drop one, or add -o FILE.")
        targets = dict(_target(path, kind) for path in output or ())
        for path in targets:
            writing.refuse_foreign_view(path)
        threshold = units.parse_share("--max-slowdown", "10%" if max_slowdown is None else max_slowdown)
        if max_slowdown and not baseline:
            console.log.warning("--max-slowdown has no effect without --baseline.")
        limits = {"p99": p99, "cold_start": cold_start, "max_memory": max_memory, "min_map": min_map}
        wanted = deployment.resolve(profile, **limits, min_matched=min_matched, max_map_drop=max_map_drop)
        judged = profile or wanted.limits_accuracy or has_budgets(wanted.budgets)

        files = list(dict.fromkeys(files))
        saved = {file: open_saved(file) for file in files}
        if study := next((each for each in saved.values() if isinstance(each, Study)), None):
            if len(files) > 1 or baseline or judged or price or "csv" in (kind, *targets.values()):
                raise BadInput(
                    f"A file of wtk {study.kind} is redrawn alone, as HTML or Markdown. Side by side, CSV, "
                    "budgets, --price and --baseline are for the report.json of wtk compare."
                )
            study, document = assess_study(study)
            return _publish(document, document, targets, kind, study.model_dump_json() if json else None)
        contests = {file: each for file, each in saved.items() if isinstance(each, Contest)}
        opened = {file: each for file, each in saved.items() if isinstance(each, Report)}
        is_of_machines = baseline or price or any(each.machines for each in opened.values())
        if contests and is_of_machines:
            raise BadInput(
                "--baseline, --price and fleets are for one model. Name that candidate's own report."
            )
        if contests or (not is_of_machines and rivals.are_rivals(list(opened.values()))):
            return _choose(
                {file: contests.get(file) or opened[file] for file in files},
                wanted,
                bool(judged),
                targets,
                kind,
                json,
            )
        parts = [(file, part) for file, report in opened.items() for part in fleet.split(report)]
        replaced = [file for file, report in opened.items() if _is_replaced(file, report)]
        reports = [_judged(file, part, wanted) for file, part in parts]
        reports = [
            outdated(each) if file in replaced else each
            for (file, _), each in zip(parts, reports, strict=True)
        ]
        labelled, gates = comparison.label(reports, [file for file, _ in parts]), dict[str, "Gate"]()
        prices = cost.match_prices(options.prices(price), list(labelled))
        labelled = {label: cost.priced(report, prices.get(label)) for label, report in labelled.items()}
        remarks = [text for report in opened.values() for text in fleet.losses(report)]
        vanished = []
        if baseline:
            old = open_report(baseline)
            pairs = {label: fleet.counterpart(report, old) for label, report in labelled.items()}
            gates = {
                label: gate.check(pair, labelled[label], threshold) for label, pair in pairs.items() if pair
            }
            if not gates:
                raise BadInput(
                    f"{baseline} has no configurations from {', '.join(pairs)}. Give a baseline that has."
                )
            remarks += [
                f"The baseline has no {label}, so that is not gated." for label in pairs if label not in gates
            ]
            failed = {name for report in opened.values() for name in fleet.failures(report)}
            vanished = [part for part in fleet.split(old) if part.environment.gpu_type in failed]
            remarks += [f"Regression: {part.environment.gpu_type} ran in the baseline." for part in vanished]
        unlike = (
            text for other in reports[1:] for text in gate.differences(reports[0], other, hardware=False)
        )
        warnings, purchase = list(dict.fromkeys([*unlike, *remarks])), cost.advice(labelled)
        for warning in dict.fromkeys(
            [*warnings, *(text for each in gates.values() for text in each.warnings)]
        ):
            console.log.warning("%s", warning)
        shown = labelled, purchase, warnings, gates
        as_json = jsonlib.dumps(_as_json(labelled, gates, warnings, purchase)) if json else None
        _publish(comparison.document(*shown), comparison.for_terminal(*shown), targets, kind, as_json)
        # In a fleet, one type inside the budgets is an answer.
        answered = {file for (file, _), report in zip(parts, reports, strict=True) if report.recommended}
        if (
            (judged and len(answered) < len(files))
            or vanished
            or (baseline and replaced)
            or any(each.regressions for each in gates.values())
        ):
            raise typer.Exit(CheckFailed.exit_status)


def _choose(
    files: "dict[Path, Contest | Report]",
    wanted: deployment.Deployment,
    is_judged: bool,
    targets: dict[Path, str],
    kind: str | None,
    json: bool,
) -> None:
    from toolkit.analysis.assessment import assess
    from toolkit.analysis.choosing import choose
    from toolkit.cli.common.saved_candidates import entrants_in
    from toolkit.report import contest_view

    entrants, packages = [], dict[str, Path]()
    for file, each, package in entrants_in(files):
        entrants.append(
            each.model_copy(update={"report": each.report and _judged(file, assess(each.report), wanted)})
        )
        packages |= {each.name: package} if package else {}
    if len({each.name for each in entrants}) < len(entrants):
        raise BadInput("These reports have candidates of the same name. Give each candidate's own report.")
    result = choose(entrants, all(each.complete for each in files.values()))
    reports = {each.name: each.report for each in result.candidates if each.report}
    choice = result.model_dump(mode="json", exclude={"candidates": {"__all__": {"report"}}, "tool": True})
    as_json = jsonlib.dumps(choice | _as_json(reports, {}, [], None))
    _publish(
        contest_view.document(result),
        contest_view.summary(candidates.as_typed(result, packages)),
        targets,
        kind,
        as_json if json else None,
    )
    if is_judged and candidates.has_no_answer(result):
        raise typer.Exit(CheckFailed.exit_status)


def _publish(
    whole: "Document", printed: "Document", targets: dict[Path, str], kind: str | None, json: str | None
) -> None:
    from toolkit.report import terminal, writing

    for path, each in targets.items():
        writing.write_view(path, each, whole)
        console.log.info("Wrote %s", path)
    if json:
        print(json)
    elif kind and not targets:
        print(writing.FORMATS[kind].render(whole), end="")
    else:
        console.show(terminal.render(printed))


def _is_replaced(file: Path, report: "Report") -> bool:
    """Whether this is a package's own report, and the package now holds other graphs."""
    from toolkit.package.folder import REPORT, existing_package

    folder = file if file.is_dir() else file.parent
    with suppress(BadInput):  # a report is of use beside a damaged package too
        package = existing_package(folder) if file == folder or file.name == REPORT else None
        return package is not None and package.manifest.onnx_sha256 != report.model.onnx_sha256
    return False


def _judged(file: Path, report: "Report", wanted: deployment.Deployment) -> "Report":
    from toolkit.analysis.assessment import rejudge

    wanted.refuse_other_sizes(report.model.sizes, file)
    replayed, lacking = report.settings.traffic, set(wanted.batches or ()) - set(report.settings.batches)
    remedy = "Measure it with wtk compare --profile, or give only the budgets, as flags."
    if lacking:
        raise BadInput(
            f"The profile has batch {format_batches(lacking)}, which {file} did not measure. {remedy}"
        )
    if wanted.traffic and not (replayed and replayed.sizes == wanted.traffic.replay(len(replayed.sizes))):
        raise BadInput(f"{file} did not replay the profile's traffic. {remedy}")
    if wanted.arrivals and wanted.arrivals != report.settings.arrivals:
        raise BadInput(f"{file} did not measure the profile's rate and input. {remedy}")
    return rejudge(
        report,
        wanted.budgets,
        wanted.min_matched,
        wanted.max_map_drop,
        wanted.batches or (),
        wanted.precisions,
        on_traffic=bool(wanted.traffic or not wanted.batches),
    )


def _target(path: Path, kind: str | None) -> tuple[Path, str]:
    if path.is_dir():
        return path / f"report.{kind or 'html'}", kind or "html"
    by_name = _KINDS.get(path.suffix.lower().removeprefix("."))
    if kind and by_name and kind != by_name:
        raise BadInput(f"-o {path} does not suit --format {kind}. Drop --format, or change the name.")
    if not (chosen := kind or by_name):
        raise BadInput(f"-o {path} does not say which form to write. End it in .html, .md or .csv.")
    return path, chosen


def _as_json(
    labelled: dict[str, "Report"], gates: dict[str, "Gate"], warnings: list[str], purchase: str | None
) -> dict[str, object]:
    reports = [
        {
            "label": label,
            **report.model_dump(mode="json", include={"complete", "verdict", "findings"}),
            "baseline": asdict(gates[label]) if label in gates else None,
        }
        for label, report in labelled.items()
    ]
    return {"reports": reports, "warnings": warnings, "purchase": purchase}
