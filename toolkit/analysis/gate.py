"""Whether a report is worse than a baseline, and whether the two can be compared."""

from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.analysis import regressions
from toolkit.errors import BadInput
from toolkit.package.batches import format_batches
from toolkit.records import formatting
from toolkit.records.narrowing import alike
from toolkit.records.schema import Report


@dataclass(frozen=True)
class Regression:
    row: str
    kind: str
    sentence: str


@dataclass(frozen=True)
class Gate:
    compared: int  # rows
    max_slowdown: float
    regressions: tuple[Regression, ...]
    warnings: tuple[str, ...]

    @property
    def summary(self) -> str:
        count, rows = len(self.regressions), f"{self.compared} configuration{'s' * (self.compared != 1)}"
        outcome = f"{count} regression{'s' * (count > 1)}" if count else "No regression"
        return (
            f"{outcome} against the baseline ({rows} compared, {100 * self.max_slowdown:g}% slower allowed)."
        )


def check(old: Report, new: Report, max_slowdown: float) -> Gate:
    now, found, absent, compared = {row.name: row for row in new.rows}, [], [], 0
    chosen = old.recommended.name if old.recommended else None
    warnings = [*differences(old, new)]
    for before in old.measured:
        after = now.get(before.name)
        if after and after.status == "ok":
            compared += bool(set(old.settings.batches) & set(new.settings.batches))
            before, after = alike(before, after)
            noise = regressions.unsteadiness(before, after)
            if noise > max_slowdown:
                warnings.append(
                    f"{after.name} ran unsteadily, so a slowdown under {noise:.0%} counts as noise."
                )
            allowed = max(noise, max_slowdown)
            sentences = {
                "latency": regressions.latency(before, after, allowed),
                "traffic": regressions.replay(before, after, allowed) if _calls(old) == _calls(new) else (),
                "load": regressions.load(before, after, new, allowed) if _are_alike(old, new) else (),
                "stall": regressions.stalls(before, after),
                "accuracy": regressions.accuracy(before, after, new),
                "resources": regressions.resources(before, after),
            }
            found += [Regression(after.name, kind, text) for kind, each in sentences.items() for text in each]
        elif after and (after.status == "failed" or before.name == chosen):
            found.append(
                Regression(after.name, "status", f"It ran before, and is now {after.status}: {after.reason}")
            )
        else:
            absent.append(before)
    if not compared and not found:
        raise BadInput(
            "The report and the baseline have no measured configuration and batch size in common. "
            "Run wtk compare with the baseline's --backends, --precision and --batch."
        )
    if absent:
        warnings.append(f"Only the baseline measured {formatting.names(absent)}.")
    if added := [row for row in new.measured if row.name not in {each.name for each in old.measured}]:
        warnings.append(f"The baseline did not measure {formatting.names(added)}.")
    return Gate(compared, max_slowdown, tuple(found), tuple(warnings))


def _are_alike(old: Report, new: Report) -> bool:
    return old.settings.arrivals == new.settings.arrivals


def _calls(report: Report) -> tuple[int, ...]:
    return report.settings.traffic.sizes if report.settings.traffic else ()


def have_same_images(old: Report, new: Report) -> bool:
    """Where a report has only the hash that includes the canvas, another canvas leaves the count to go by."""
    if old.inputs.files_sha256 and new.inputs.files_sha256:
        return old.inputs.files_sha256 == new.inputs.files_sha256
    if (old.model.canvas, old.settings.batches[-1]) == (new.model.canvas, new.settings.batches[-1]):
        return old.inputs.sha256 == new.inputs.sha256
    return old.inputs.count == new.inputs.count


def differences(old: Report, new: Report, hardware: bool = True) -> Iterator[str]:
    """What makes two reports' figures less than comparable."""
    for what, was, now in [
        ("device", formatting.device(old), formatting.device(new)),
        ("CPU", *(f"{r.environment.cpu} with {r.environment.cores} cores" for r in (old, new))),
        ("driver", old.environment.driver, new.environment.driver),
    ]:
        if (
            hardware
            and was != now
            and (what == "device" or old.settings.device == new.settings.device == "cuda")
        ):
            yield f"The hardware differs: the {what} was {was}, and is {now}."
    if not have_same_images(old, new):
        yield f"The inputs differ: {old.inputs.count} and {new.inputs.count} images, with other hashes."
    if formatting.subject(old) != formatting.subject(new):
        yield f"The models differ: {formatting.subject(old)} and {formatting.subject(new)}."
    if (sizes := [format_batches(r.settings.batches) for r in (old, new)])[0] != sizes[1]:
        yield f"The batch sizes differ: {sizes[0]} and {sizes[1]}."
    if _calls(old) != _calls(new):
        yield "The traffic differs."
    if not _are_alike(old, new):
        yield "The rates or their inputs differ, so latency under load is not compared."
    if old.settings.threshold != new.settings.threshold:
        yield f"The score thresholds differ: {old.settings.threshold:g} and {new.settings.threshold:g}."
    if bool(old.inputs.annotated) != bool(new.inputs.annotated):
        yield "Only one of the runs had annotations, so mAP is not compared."
    if any(row.neighbours for row in (*old.rows, *new.rows)):
        yield "Another process was on the GPU during one of the runs."
