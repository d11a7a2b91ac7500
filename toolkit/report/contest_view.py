"""What a comparison of several candidates shows."""

import functools
from collections.abc import Sequence

from toolkit.analysis.verdict import scores_nothing
from toolkit.package.sizes import format_sizes
from toolkit.records.candidates import Candidate, Contest
from toolkit.records.formatting import NONE, counted, device, number
from toolkit.report import comparison
from toolkit.report.document import Chart, Document, Marked, Statement, Table
from toolkit.report.summary import OF_ACCURACY, findings

_MOST_LINES, _MOST_FAILURES = 14, 2


def document(contest: Contest) -> Document:
    reports = {each.name: each.report for each in contest.candidates if each.report}
    reasons = [
        f"{each.name}: {each.reason}" for each in contest.candidates if each.reason and not each.failure
    ]
    return Document(
        _title(contest),
        [_verdict(contest), *_failures(contest)],
        [_table(contest, contest.candidates)],
        functools.partial(_charts, contest),
        notes=[Statement("Why the others lose", lines=reasons)] * bool(reasons),
        command=contest.command,
        ending=contest.load,
        parts=[
            comparison.whole(
                name,
                [
                    Statement(
                        each.verdict.reason.replace("Deploy ", "Its best is ", 1), "", each.verdict.caveats
                    )
                ],
                each,
            )
            for name, each in reports.items()
        ],
        reports=reports,
    )


def summary(contest: Contest, remarks: Sequence[str] = ()) -> Document:
    """For one screen of a terminal."""
    timed = [each for each in contest.candidates if each.p50_ms]
    kept = sorted(timed, key=lambda each: (each is not contest.choice, not each.on_frontier))[:_MOST_LINES]
    remarks = [
        *[f"The page has {counted(len(timed) - len(kept), 'more candidate')}."] * (len(kept) < len(timed)),
        *remarks,
    ]
    failures, chosen = _failures(contest), contest.choice
    if len(failures) > _MOST_FAILURES:
        rest = f"{len(failures) - _MOST_FAILURES} more failed, for reasons that the page gives."
        failures = [*failures[:_MOST_FAILURES], Statement(rest, "bad")]
    found = (
        [each for each in chosen.report.findings if each.kind in OF_ACCURACY]
        if chosen and chosen.report
        else []
    )
    notes = [*failures, *findings(found), *map(Statement, remarks)]
    return Document(
        _title(contest), [_verdict(contest)], [_table(contest, kept)], notes=notes, ending=contest.load
    )


def _title(contest: Contest) -> str:
    where = next((f" on {device(each.report)}" for each in contest.candidates if each.report), "")
    return counted(len(contest.candidates), "candidate") + where


def _verdict(contest: Contest) -> Statement:
    return Statement(contest.reason, "good" if contest.chosen else "warn", contest.caveats)


def _failures(contest: Contest) -> list[Statement]:
    return [
        Statement(f"Failed: {each.name}", "bad", [each.failure])
        for each in contest.candidates
        if each.failure
    ]


def latency_note(contest: Contest) -> str:
    return next((each.measured for each in contest.candidates if each.measured), "")


def _table(contest: Contest, candidates: Sequence[Candidate]) -> Table:
    timed = sorted((each for each in candidates if each.p50_ms), key=lambda each: each.p50_ms or 0)
    has_map = any(each.map is not None for each in timed)
    rows = [
        [
            each.name,
            format_sizes(each.report.model.sizes if each.report else ()),
            number(each.p50_ms),
            number(each.p99_ms),
            number(each.images_per_s),
        ]
        + (_accuracy(each) if has_map else [])
        + [_standing(each, contest)]
        for each in timed
    ]
    headers = [
        "Candidate",
        "Input\nsize",
        "p50\nms",
        "p99\nms",
        "Images\n/s",
        *["mAP", "Gap,\n95%", "Threshold"] * has_map,
        "",
    ]
    note = f"Latency is {latency_note(contest)}, and images/s at the best batch size." if timed else ""
    if any(each.map_gap for each in contest.candidates):
        note += f" Gap is from the mAP of {contest.held_against}, by a paired bootstrap over the images."
    return Table("Candidates", headers, rows, note, chosen=contest.chosen)


def _accuracy(each: Candidate) -> list[str | Marked]:
    gap = "{:+.1f} to {:+.1f}".format(*each.map_gap) if each.map_gap else NONE
    return [
        NONE if each.map is None else f"{each.map:.2f}",
        gap,
        f"{each.threshold:g}" if each.threshold else NONE,
    ]


def _standing(each: Candidate, contest: Contest) -> str | Marked:
    if each.name == contest.chosen:
        return "chosen"
    if not each.is_eligible and each.report:
        broken = [
            name
            for loser in each.report.verdict.losers
            if loser.row.name == each.configuration
            for name in loser.broke
        ]
        is_plain = not broken or scores_nothing(each.report.measured)
        return Marked("ruled out" if is_plain else f"misses {broken[0]}", "bad")
    is_tie = each.is_tie or (each.name == contest.held_against and contest.chosen)
    return "tie" if is_tie else "frontier" if each.on_frontier else ""


def _charts(contest: Contest) -> list[Chart]:
    from toolkit.report.contest_chart import of_contest

    return (
        of_contest(contest, latency_note(contest)) if any(each.p50_ms for each in contest.candidates) else []
    )
