"""A soak's drops, findings and summary, from its samples alone."""

from collections.abc import Iterator

import numpy as np

from toolkit.records.formatting import clock, counted, number, times
from toolkit.records.schema import Finding
from toolkit.soak import causes, changepoints
from toolkit.soak.schema import Drop, Soak, series, typical

NOTICE = 0.05  # a smaller drop is shown only if --max-drop is smaller still
LEAK_MB = 8
FREEZE_TIMES, FREEZE_MS = 10, 50
IDLE_TIMES, IDLE_MS = 2, 0.5
MOST_SHOWN = 5  # drops with a finding of their own


def assess(soak: Soak) -> Soak:
    drops, findings, last_edge = [], [], 0
    for fall in changepoints.find_falls(series(soak.samples, "images_per_s"), min(NOTICE, soak.max_drop)):
        around = causes.Around(soak.samples, fall, last_edge)
        found = causes.explain(around, soak.environment.cores)
        last_edge = fall.end or fall.start
        drops.append(_drop(soak, fall, found))
        findings.append(_drop_finding(soak, drops[-1], found, causes.locate(around)))
    deepest = sorted(range(len(drops)), key=lambda index: -drops[index].share)[:MOST_SHOWN]
    findings = [findings[index] for index in sorted(deepest)]
    findings += [*_leaks(soak), *_freezes(soak), *_idle(soak), *_neighbours(soak)]
    passed = not soak.failure and all(drop.share <= soak.max_drop for drop in drops)
    soak = soak.model_copy(update={"drops": tuple(drops), "findings": tuple(findings), "passed": passed})
    return soak.model_copy(update={"summary": _summary(soak)})


def _drop(soak: Soak, fall: changepoints.Fall, found: list[causes.Cause]) -> Drop:
    return Drop(
        kind="step" if fall.sudden else "drift",
        began_s=soak.samples[fall.start].at_s,
        ended_s=None if fall.end is None else soak.samples[fall.end].at_s,
        held=round(fall.held, 3),
        before=round(fall.before, 3),
        lowest=round(fall.lowest, 3),
        share=round(1 - fall.lowest / fall.held, 4),
        causes=tuple(cause.name for cause in found),
    )


def _fell(drop: Drop) -> str:
    when = clock(drop.began_s)
    if drop.kind == "drift":
        return f"drifted down {drop.share:.0%} from {when} on"
    if drop.before < 0.9 * drop.held:
        return f"fell again at {when}, by {drop.share:.0%} in all"
    return f"fell {drop.share:.0%} at {when}"


def _drop_finding(soak: Soak, drop: Drop, found: list[causes.Cause], where: str | None) -> Finding:
    last = typical(series(soak.samples[-5:], "images_per_s"))
    if drop.ended_s is not None:
        ending = f"recovered at {clock(drop.ended_s)}"
    else:
        ending = (
            f"had come back only to {number(last)} by the end"
            if last > drop.lowest + (drop.held - drop.lowest) / 4
            else "did not recover"
        )
    evidence = [
        f"It went from {number(drop.before)} images/s to as low as {number(drop.lowest)}, and {ending}."
    ]
    evidence += filter(None, [*(cause.evidence for cause in found), where])
    why = (
        f", as {' and '.join(cause.what for cause in found)}"
        if found
        else ", and nothing measured explains it"
    )
    unseen = (
        "Likely something that wtk cannot see: the CPU's clock, a CPU quota, or a neighbour on a shared host."
    )
    return Finding(
        rows=(soak.row,),
        kind="drop" if drop.kind == "step" else "drift",
        title=f"Throughput {_fell(drop)}{why}",
        evidence=evidence,
        cause="" if found else unseen,
        remedy=found[0].remedy
        if found
        else "Soak again. If it returns at the same time, try another backend; if not, look at the host.",
    )


def _memories(soak: Soak) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each kind of memory that was read: its name, the times and the sizes."""
    watched = {"Host memory": "host_memory_mb", "GPU memory": "gpu_memory_mb"}
    if np.isnan(series(soak.samples, "gpu_memory_mb")).all():
        watched["The whole GPU's memory in use"] = "gpu_used_mb"
    for name, reading in watched.items():
        sizes = series(soak.samples, reading)
        if (read := ~np.isnan(sizes)).any():
            yield name, series(soak.samples, "at_s")[read], sizes[read]


def _memory_summary(soak: Soak) -> str:
    if any(finding.kind == "leak" for finding in soak.findings):
        return "Memory grew."
    rises = {}
    for name, _, sizes in _memories(soak):
        if tenth := len(sizes) // 10:
            rises[name] = sizes[-tenth:].min() - sizes[: 2 * tenth].max()
    risen = [
        f"{name} rose by {rise:,.0f} MB, though not steadily."
        for name, rise in rises.items()
        if rise >= LEAK_MB
    ]
    return " ".join(risen) or "Memory did not grow." * bool(rises)


def _leaks(soak: Soak) -> Iterator[Finding]:
    for name, moments, sizes in _memories(soak):
        if (start := changepoints.find_growth(sizes, LEAK_MB)) is not None:
            began = moments[start]
            hourly = 3600 * np.polyfit(moments[start:], sizes[start:], 1)[0]
            hourly = float(f"{hourly:.2g}")
            yield Finding(
                rows=(soak.row,),
                kind="leak",
                title=f"{name} grew from {clock(began)} on, and had not stopped",
                evidence=[
                    f"From {sizes[start]:,.0f} to {sizes[-1]:,.0f} MB, about {hourly:,.0f} MB an hour."
                ],
                cause="Likely a leak, unless a longer soak levels off.",
                remedy="Soak another backend to tell whose it is. Until it is fixed, restart on a schedule.",
            )


def _freezes(soak: Soak) -> Iterator[Finding]:
    usual = typical(series(soak.samples, "slowest_ms"))
    frozen = [each for each in soak.samples if each.slowest_ms > max(FREEZE_TIMES * usual, usual + FREEZE_MS)]
    if frozen:
        worst = sorted(frozen, key=lambda each: -each.slowest_ms)[:3]
        listed = ", ".join(f"{number(each.slowest_ms)} ms at {clock(each.at_s)}" for each in worst)
        yield Finding(
            rows=(soak.row,),
            kind="freeze",
            title=f"A call froze in {counted(len(frozen), 'sample')} of {len(soak.samples):,}",
            evidence=[f"{listed}. The slowest call of a sample usually takes {number(usual)} ms."],
            cause="Likely the host paused the process, or another process held the driver's lock.",
            remedy="Look for what ran at those times, and give callers a timeout that allows for it.",
        )


def _idle(soak: Soak) -> Iterator[Finding]:
    medians = {each.gap_s: float(np.median(each.calls_ms)) for each in soak.idle if each.calls_ms}
    warm = medians.pop(0, np.nan)
    slow = {gap: ms for gap, ms in medians.items() if ms > max(IDLE_TIMES * warm, warm + IDLE_MS)}
    if not slow:
        return
    evidence = [
        f"After {gap:g} s: {number(ms)} ms, against {number(warm)} ms warm." for gap, ms in slow.items()
    ]
    loaded = typical(series(soak.samples, "clock_mhz"))
    rested = min(
        (each.clock_mhz for each in soak.idle if each.gap_s in slow and each.clock_mhz), default=np.nan
    )
    cause = "Likely the CPU slept deeply, and its caches went cold."
    remedy = "Budget for the slower figure, or try the CPU's performance governor."
    if rested < 0.8 * loaded:
        evidence.append(f"The GPU's clock had sunk to {rested:,.0f} MHz, from {loaded:,.0f} under load.")
        cause, remedy = (
            "",
            "Budget for the slower figure, call the detector in between, or lock the GPU's clocks.",
        )
    title = f"The first call after a pause takes up to {times(max(slow.values()) / warm)} times as long"
    yield Finding(rows=(soak.row,), kind="idle", title=title, evidence=evidence, cause=cause, remedy=remedy)


def _neighbours(soak: Soak) -> Iterator[Finding]:
    if (count := typical(series(soak.samples[:3], "other_processes"))) >= 1:
        yield Finding(
            rows=(soak.row,),
            kind="neighbours",
            title="The GPU was shared from the start",
            evidence=[f"{counted(round(count), 'other process', 'es')} held it as the soak began."],
            cause="If that work was running, even the opening level is likely too low.",
            remedy="Soak again with the GPU free, unless production shares it too.",
        )


def _summary(soak: Soak) -> str:
    ran = clock(soak.ran_s)
    opening = f"The worker failed after {ran}: {soak.failure} " if soak.failure else ""
    if not soak.complete and not soak.failure:
        opening = f"Stopped at {ran} of {clock(soak.duration_s)}. "
    if len(soak.samples) < changepoints.ENOUGH:
        few = f"{counted(len(soak.samples), 'sample')}, and finding a drop takes {changepoints.ENOUGH}"
        return f"{opening}Too short to judge: {few}. Soak for longer, or with fewer sizes."
    memory = _memory_summary(soak)
    if not soak.drops:
        low, usual, high = np.percentile(series(soak.samples, "images_per_s"), [5, 50, 95])
        held = f"Throughput held at {number(usual)} images/s for {ran}."
        if low < 0.8 * high:
            held = f"No drop stands out in {ran}, but images/s ranged from {number(low)} to {number(high)}."
        return f"{opening}{held} {memory}".strip()
    worst = max(soak.drops, key=lambda drop: drop.share)
    side = "beyond" if worst.share > soak.max_drop else "within"
    among = f" That is the deepest of {len(soak.drops)} drops." * (len(soak.drops) > 1)
    return (
        f"{opening}Throughput {_fell(worst)}, from {number(worst.held)} to {number(worst.lowest)} images/s, "
        f"{side} --max-drop {100 * soak.max_drop:g}%.{among} {memory}"
    ).strip()
