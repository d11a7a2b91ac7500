"""The order of a comparison's work: first what the verdict needs, then one row at a time."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from toolkit.accuracy.matching import LEAST_MAP
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.analysis.assessment import assess
from toolkit.analysis.verdict import scores_nothing
from toolkit.compare.accuracy import AccuracyCheck
from toolkit.compare.leader import leader_of
from toolkit.compare.measuring import RowRun, Shared
from toolkit.compare.preparation import Need, count_processes
from toolkit.compare.reference_worker import NO_REFERENCE, Reference, produce_reference
from toolkit.compare.rows import Scope
from toolkit.compare.time_left import Ahead, TimeLeft
from toolkit.compare.worst_images import WorstImages
from toolkit.errors import Unavailable, WtkError
from toolkit.package.folder import Package
from toolkit.records.formatting import outcome
from toolkit.records.schema import Report, RowKey
from toolkit.system.progress import Progress, prefixed
from toolkit.system.subprocesses import WorkerFailed, run_worker
from toolkit.system.tasks import WorkerGroup

log = logging.getLogger(__name__)

_REFERENCE_THREADS = 4  # beside the engines
_FEW_THREADS = {"OMP_NUM_THREADS": str(_REFERENCE_THREADS), "OMP_WAIT_POLICY": "PASSIVE"}


def prepare(
    shared: Shared, todo: Sequence[RowKey], report: Report, sharers: int, progress: Progress
) -> Reference:
    """What the first row needs. Nothing in it is timed. So many comparisons share the machine meanwhile."""
    request, processes = shared.request, max(1, count_processes(shared.request) // sharers)
    # By the time that the other rows begin, the first is likely to lead.
    glance = shared.glance if request.protocol.cuts_short else shared.whole
    first = _needs(shared, todo[:1], assess(report))
    later = [(key, glance) for key in todo[1:] if key.needs_build]
    shared.engines.announce([*first, *later])
    # The others' engines are built now only with cores that the first's and the reference leave idle.
    has_room = shared.engines.fit_at_once([*first, *later], processes - _REFERENCE_THREADS)
    return _reference_beside(
        shared, [*first, *later] if first and has_room else first, processes - 1, progress
    )


def measure_rows(
    package: Package,
    shared: Shared,
    reference: Reference,
    todo: Sequence[RowKey],
    report: Report,
    truth: GroundTruth | None,
    progress: Progress,
) -> Iterator[Report]:
    """`report` with each further row."""
    request, timeline, report = shared.request, shared.timeline, assess(report)
    time_left = TimeLeft(timeline)

    def told(label: str, fraction: float | None = None) -> None:
        progress(time_left.before(label), fraction)

    shared = replace(shared, job=replace(shared.job, from_source=reference.from_source))
    check = AccuracyCheck(package.manifest, reference.results, truth, request.threshold)
    worst = WorstImages(shared.job.images, package.manifest.labels, request.pictures)
    report, rows = _with_reference(report, reference, check), {row.key: row for row in report.rows}
    for done, key in enumerate(todo, 1):
        if done > 1 and key.needs_build:
            needs = _needs(shared, todo[done - 1 :], report)
            shared.engines.build_together(needs, count_processes(request), told)
        title, scope = f"{done}/{len(todo)} {key.name}", _scope(shared, key, report)
        row = RowRun(shared, key, prefixed(told, title)).measure(scope, leader_of(report))
        if row.status == "ok" and not row.is_emulated:
            places = shared.glance_places if row.partial else None
            seen, may_be_chosen = functools.partial(worst.offer, key), key.mode == "tuned" and not row.partial
            accuracy = check.accuracy(shared.results(key), places, seen, may_be_chosen)
            row = row.model_copy(update={"accuracy": accuracy})
        shared.results(key).unlink(missing_ok=True)
        rows[key] = row
        results = {
            "rows": tuple(rows.values()),
            "pictures": worst.pictures(),
            "steps": timeline.steps,
            "complete": done == len(todo),
        }
        report = assess(report.model_copy(update=results))
        time_left.after(key, [_ahead(shared, each, report) for each in todo[done:]])
        log.info("%s", time_left.before(f"{title}: {outcome(row)}"))
        yield report


def _scope(shared: Shared, key: RowKey, report: Report) -> Scope:
    """A glance comes first where there is a row to beat. It is all for one that cannot be recommended."""
    has_tuned = any(row.mode == "tuned" for row in report.measured)
    is_hopeless = (key.mode == "plain" and has_tuned) or scores_nothing(report.measured)
    has_glance = shared.request.protocol.cuts_short and (is_hopeless or leader_of(report))
    return shared.glance if has_glance and not key.engine else shared.whole


def _ahead(shared: Shared, key: RowKey, report: Report) -> Ahead:
    scope = _scope(shared, key, report)
    build_s = shared.engines.slow_build_s((key, scope)) if key.needs_build else 0
    return Ahead(key, scope.is_partial, build_s)


def _needs(shared: Shared, keys: Sequence[RowKey], report: Report) -> list[Need]:
    return [(key, _scope(shared, key, report)) for key in keys if key.needs_build]


def _with_reference(report: Report, reference: Reference, check: AccuracyCheck) -> Report:
    known = {
        "reference": reference.name,
        "reference_map": (score := check.reference_scores(None).map),
        "reference_classes": check.reference_scores(None).classes,
        "source_map": check.scores(reference.source_results).map,
        "source": reference.source,
    }
    if score is not None and score < LEAST_MAP:
        log.warning("The model itself scores only %.2f mAP, so nothing will be recommended.", score)
    return report.model_copy(update={"inputs": report.inputs.model_copy(update=known)})


def _reference_beside(shared: Shared, needs: Sequence[Need], others: int, progress: Progress) -> Reference:
    """The reference, and beside it the first row's engines, in so many other processes."""
    reference = None
    if shared.engines.shareable(needs, others):
        with WorkerGroup(progress) as tasks:
            building = tasks.start(functools.partial(shared.engines.build_together, needs, others))
            producing = tasks.start(functools.partial(_reference, shared, env=_FEW_THREADS))
            building.result()
            with suppress(WtkError):  # perhaps for want of memory, so it is tried again alone
                reference = producing.result()
    try:
        reference = reference or _reference(shared, progress)
    except (WorkerFailed, Unavailable) as error:
        log.warning("No result can be verified, because the reference failed: %s", error)
        return Reference(NO_REFERENCE, from_source=False, results=None)
    if reference.source_failure:
        log.warning("What the canvas costs the model is not measured, since %s", reference.source_failure)
    return reference


def _reference(shared: Shared, progress: Progress, env: Mapping[str, str] | None = None) -> Reference:
    with shared.timeline.step("reference", "reference"):
        return run_worker(
            produce_reference, shared.job, prefixed(progress, "reference"), shared.request.patience_s, env
        )
