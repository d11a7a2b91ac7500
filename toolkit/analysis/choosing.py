"""Which of several models and input sizes to deploy."""

import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from toolkit.analysis.budgets import best_option
from toolkit.analysis.gate import have_same_images
from toolkit.analysis.rivals import as_candidates
from toolkit.analysis.verdict import threshold_advice
from toolkit.package.literals import split_head
from toolkit.records.candidates import Candidate, Contest, Entrant
from toolkit.records.formatting import number
from toolkit.records.schema import Report, Row

_LEAST_IMAGES = 2  # for a bootstrap


def choose(entrants: Sequence[Entrant], complete: bool = True) -> Contest:
    candidates, remarks = as_candidates(entrants)
    reports = {each.name: each.report for each in candidates if each.report and each.p50_ms}
    unranked = _why_unranked(reports)
    if not unranked:
        candidates = [
            each.model_copy(update={"on_frontier": _is_on_frontier(each, candidates)}) for each in candidates
        ]
    eligible = sorted((each for each in candidates if each.is_eligible), key=_slowness)
    least = max((each.settings.budgets.min_map or 0 for each in reports.values()), default=0)
    chosen = anchor = None
    if eligible and not unranked:
        anchor = eligible[0] if least else max(eligible, key=_map)
        candidates = [_held_against(each, anchor) for each in candidates]
        ties = {each.name for each in candidates if each.is_tie}
        chosen = next(each for each in eligible if each is anchor or each.name in ties)
    elif len(eligible) == 1 and any(each.report and each.report.verdict.nearest_miss for each in candidates):
        chosen = eligible[0]
    chosen = next((each for each in candidates if complete and chosen and each.name == chosen.name), None)
    if not complete:
        reason = (
            "The run is still going or was interrupted, so nothing is chosen. --resume goes on from here."
        )
    elif chosen:
        reason = _why(chosen, anchor, least)
    else:
        reason = _why_none(candidates, unranked)
    return Contest(
        complete=complete,
        chosen=chosen.name if chosen else None,
        held_against=anchor.name if anchor else None,
        reason=reason,
        caveats=(*[unranked] * bool(unranked and chosen), *remarks, *_caveats(chosen)),
        load=load_line(chosen, chosen.package or "PACKAGE") if chosen else None,
        candidates=tuple(
            each.model_copy(update={"reason": _standing(each, chosen, anchor)}) for each in candidates
        ),
    )


def _latency(candidate: Candidate) -> float:
    return candidate.p50_ms or np.inf


def _slowness(candidate: Candidate) -> float:
    """With --rate max, the fastest is the one that serves the most."""
    arrivals = candidate.report.settings.arrivals if candidate.report else None
    return 1 / (candidate.images_per_s or 1) if arrivals and not arrivals.rate else _latency(candidate)


def _map(candidate: Candidate) -> float:
    return -1 if candidate.map is None else candidate.map


def _why_unranked(named: Mapping[str, Report]) -> str:
    reports = list(named.values())
    if lacking := [name for name, each in named.items() if not each.inputs.annotated]:
        some = f", which {', '.join(lacking)} did not have" * (len(lacking) < len(reports))
        return f"Accuracy cannot be ranked without --annotations{some}."
    for each in reports[1:]:
        if not have_same_images(reports[0], each):
            return "Accuracy cannot be ranked, since the reports are on different images."
        if _task(each) != _task(reports[0]):
            return "Accuracy cannot be ranked, since the models predict different things."
        if reports[0].inputs.annotations_sha256 != each.inputs.annotations_sha256:
            return "Accuracy cannot be ranked, since the reports have different annotations."
    return ""


def _task(report: Report) -> str:
    return split_head(report.model.head)[1]


def _is_on_frontier(own: Candidate, candidates: Sequence[Candidate]) -> bool:
    def beats(other: Candidate) -> bool:
        is_no_worse = _latency(other) <= _latency(own) and _map(other) >= _map(own)
        return is_no_worse and (_latency(other), _map(other)) != (_latency(own), _map(own))

    return own.map is not None and not any(map(beats, candidates))


def _row(candidate: Candidate) -> Row:
    assert candidate.report and candidate.report.best
    return candidate.report.best


def _resampled(candidate: Candidate) -> np.ndarray:
    accuracy = _row(candidate).accuracy
    has_enough = candidate.report and candidate.report.inputs.annotated >= _LEAST_IMAGES
    return np.array(accuracy.resampled_maps if accuracy and has_enough else ())


def _held_against(own: Candidate, anchor: Candidate) -> Candidate:
    """By a paired bootstrap over the images. Resampling biases mAP, so only the spread is taken from it."""
    if own.map is None or own is anchor:
        return own
    gap, ours, theirs = own.map - _map(anchor), _resampled(own), _resampled(anchor)
    if not len(ours) or len(ours) != len(theirs):
        return own.model_copy(update={"is_tie": True if gap == 0 else None})
    margin = 1.96 * float(np.std(ours - theirs))
    interval = round(gap - margin, 2), round(gap + margin, 2)
    return own.model_copy(update={"map_gap": interval, "is_tie": interval[0] <= 0 <= interval[1]})


def _why(chosen: Candidate, anchor: Candidate | None, least: float) -> str:
    if anchor is None:
        rank = "the only one inside the budgets"
    elif least:
        rank = f"the fastest that reaches {least:g} mAP"
    elif anchor.name == chosen.name:
        rank = "the most accurate inside the budgets"
    else:
        gap = _map(anchor) - _map(chosen)
        rank = f"faster than {anchor.name}, whose lead of {gap:.2f} mAP may be chance"
    score = "" if chosen.map is None else f"{chosen.map:.2f} mAP, "
    return (
        f"Deploy {chosen.name} with {chosen.configuration}: it is {rank}, with {score}a median of "
        f"{number(chosen.p50_ms)} ms, and {number(chosen.images_per_s)} images/s at batch {chosen.batch}."
        f"{threshold_advice(_row(chosen))}"
    )


def _why_none(candidates: Sequence[Candidate], unranked: str) -> str:
    timed = sorted((each for each in candidates if each.p50_ms), key=_slowness)
    missing = [each for each in timed if each.report and each.report.verdict.nearest_miss]
    if not timed:
        return "No candidate could be measured."
    if missing and not any(each.is_eligible for each in timed):
        misses = {each.name: best_option(_row(each), each.report.settings) for each in missing if each.report}
        name = min(misses, key=lambda each: misses[each].miss)
        breaches = " ".join(each.sentence for each in misses[name].breaches)
        return f"No candidate is inside the budgets. The closest is {name}. {breaches}"
    if unranked:
        fastest = next((each for each in timed if each.is_eligible), timed[0])
        return (
            f"{unranked} So nothing is chosen. The fastest is {fastest.name}, at {number(fastest.p50_ms)} ms."
        )
    return f"No candidate can be recommended. For {timed[0].name}: {_standing(timed[0], None, None)}"


def _standing(own: Candidate, chosen: Candidate | None, anchor: Candidate | None) -> str:
    if own.failure or not own.report:
        return own.failure or "Not measured yet."
    if not own.is_eligible:
        breaches = best_option(_row(own), own.report.settings).breaches
        return (
            " ".join(each.sentence for each in breaches)
            if own.report.verdict.nearest_miss
            else own.report.verdict.reason
        )
    if anchor is None or own.map is None or (chosen and own.name == chosen.name):
        return ""
    if own.name == anchor.name:
        return "Its lead may be chance, and it is slower."
    gap = own.map - _map(anchor)
    chance = {True: ", which may be chance", False: ", which is more than chance", None: ""}[own.is_tie]
    return f"It has {abs(gap):.2f} mAP {'more' if gap > 0 else 'less'} than {anchor.name}{chance}."


def _caveats(chosen: Candidate | None) -> Iterator[str]:
    if chosen and chosen.map is not None and not len(_resampled(chosen)):
        yield "Whether a difference in mAP is chance is not known, since the images were not resampled."
    if chosen and chosen.report:
        yield from chosen.report.verdict.caveats


def load_line(chosen: Candidate, package: str) -> str:
    row = _row(chosen)
    arguments = [package, row.backend]
    options = {"precision": row.precision, "device": row.device, "max_batch": chosen.batch}
    words = [*map(_quoted, arguments), *(f"{name}={_quoted(value)}" for name, value in options.items())]
    return f"detector = toolkit.load({', '.join(words)})"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
