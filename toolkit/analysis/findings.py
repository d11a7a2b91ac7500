"""What the samples show to be wrong, with a remedy. A cause that was not measured is only "likely"."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from toolkit.accuracy.matching import MAX_MAP_DROP, loses_too_many
from toolkit.analysis.stalls import slowest_first_calls, stalled_sizes
from toolkit.analysis.verdict import inaccuracy
from toolkit.package.batches import format_batches
from toolkit.package.literals import Precision
from toolkit.package.precisions import wider_than
from toolkit.package.sizes import format_sizes
from toolkit.records import statistics
from toolkit.records.formatting import counted, number, phases, times
from toolkit.records.narrowing import alike
from toolkit.records.schema import Finding, Report, Row, RowKey

SWITCHING = 1.15  # the time with mixed sizes, over that with each size repeated
LEAST_GAIN = 1.05  # for a narrower precision to count as faster
SLOW_START_S = 2
CLASS_DROP = 3  # points of AP
OUTSIDE_GPU = 0.4  # of a call

LinesByRow = dict[RowKey, str]

_CLEAR_LOSS = 5  # points of mAP
_TRY_TILES = "If your objects are small, try --tile. With --annotations, --tile auto finds the best size."
_STALL_CAUSES = {
    "torch": "cuDNN sets up kernels for each new shape, and TorchScript optimizes on its second call",
    "ort": "ONNX Runtime searches for convolution algorithms at each new shape",
    "trt": "TensorRT prepares or compiles kernels for each new shape",
}
_PHASE_REMEDIES = {
    "imports": "Deploy ort or trt, which do not import torch, and keep compiled .pyc files on a local disk.",
    "CUDA": "Turn on the driver's persistence mode, and check that the libraries have kernels for this GPU.",
    "load": "Keep the package on a local disk. An engine with fewer profiles is smaller: see --max-profiles.",
    "warm-up": "Warm up fewer sizes: lower max_batch in toolkit.load, or build the engine for fewer.",
    "first result": "Use toolkit.load, which does this work before it returns.",
}


def find(report: Report) -> Iterator[Finding]:
    yield from _wrong_engines(report)
    yield from _shrunk(report)
    yield from _canvas(report)
    yield from (finding for finding in _harmed_classes(report) if finding.rows)
    for check in (
        _neighbours,
        _stalls,
        _pictures,
        _switching,
        _fp16,
        _int8,
        _cpu_nodes,
        _cold_start,
        _empty_caches,
        _copies,
    ):
        yield from (finding for finding in check(report.measured) if finding.rows)


def _finding(evidence: LinesByRow, **words: str) -> Finding:
    lines = [f"{key.name}: {text}" for key, text in evidence.items()]
    return Finding.model_validate({"rows": list(evidence), "evidence": lines, **words})


def _wrong_engines(report: Report) -> Iterator[Finding]:
    for row in (row for row in report.measured if row.engine):
        wrong = inaccuracy(row, report.settings)
        evidence = [f"It gives NaN or infinity for {row.non_finite:.0%} of the images."] * bool(
            row.non_finite
        )
        if not (wrong or evidence):
            continue
        if report.model.outgrows_fp16:
            evidence.append("The model has values outside FP16's range, which wtk's own FP16 keeps in FP32.")
        cause = (
            "Its FP16 likely overflows."
            if evidence
            else "It likely has other weights, another normalisation or another NMS than the model, or "
            "layers that lose too much in FP16 or INT8."
        )
        yield Finding(
            kind="engine",
            title=f"{row.name} does not give the model's results",
            rows=(row.key,),
            evidence=(*filter(None, [wrong]), *evidence),
            cause=cause,
            remedy="Deploy a configuration that is correct, or build your engine from the package's FP16 "
            "graph. If yours is wrong in FP32 too, the fault is in its export. --pictures shows the boxes.",
        )


def _shrunk(report: Report) -> Iterator[Finding]:
    shrunk, tiles = report.inputs.shrunk, report.settings.tiles
    if shrunk is None or (tiles and not tiles.size):  # tiles are being tried beside it
        return
    yield Finding(
        kind="shrunk",
        title=f"Pictures are shrunk {shrunk.factor:g} times to fit the input size",
        evidence=(f"That is so for {shrunk.images:,} of {counted(report.inputs.count, 'image')}",),
        cause="The model likely misses objects that are small in them.",
        remedy="If your objects are small, use a smaller --tile." if tiles else _TRY_TILES,
    )


def _canvas(report: Report) -> Iterator[Finding]:
    inputs, source = report.inputs, report.inputs.source
    if source is None:
        return
    here, loss = f"at {format_sizes(report.model.sizes)}", 0.0
    # Annotations tell whether the boxes that changed were right, so they outweigh the count.
    if inputs.source_map is not None and inputs.reference_map is not None:
        loss = inputs.source_map - inputs.reference_map
        is_costly, cost = loss > MAX_MAP_DROP, f"{loss:.2f} mAP"
        evidence = (
            f"mAP is {inputs.source_map:.2f} in {source.library}, and {inputs.reference_map:.2f} {here}"
        )
    else:
        lost = source.boxes - source.matched
        is_costly = loses_too_many(lost, source.boxes, report.model.head, bool(source.better_flags))
        cost = f"{lost / max(source.boxes, 1):.0%} of its boxes"
        evidence = (
            f"{source.library} finds {source.boxes:,} boxes; {source.matched:,} of them are found {here}"
        )
    remedy = (
        f"Export with {source.better_flags}."
        if source.better_flags
        else "No other input size is known to suit better. On few images, part of the gap is chance: "
        "compare on more of your own, with --annotations."
    )
    # The library shrinks large pictures too, so mAP must show that its size does far better.
    if inputs.shrunk and 2 * inputs.shrunk.images > inputs.count and loss < _CLEAR_LOSS:
        may_help = source.better_flags and inputs.source_map is None
        remedy = f"{remedy} {_TRY_TILES}" if may_help else _TRY_TILES
    if is_costly:
        yield Finding(
            kind="canvas",
            title=f"Fitting images to the input size costs the model {cost}",
            evidence=(f"{evidence}, on {counted(inputs.count, 'image')}",),
            cause="The model likely sees images in other shapes or at other scales than in its own library.",
            remedy=remedy,
        )


def _harmed_classes(report: Report) -> Iterator[Finding]:
    """With few objects, one box on the edge of an IoU moves AP by points. So a whole object must be lost."""
    before, evidence, harmed = report.inputs.reference_classes, {}, dict[str, float]()
    for row in (
        row for row in report.measured if row.precision != "fp32" and not (row.only_size or row.engine)
    ):
        now = row.known_accuracy.classes if row.known_accuracy else {}
        drops = {name: before[name].ap - each.ap for name, each in now.items() if name in before}
        drops = {
            name: drop for name, drop in drops.items() if drop >= max(CLASS_DROP, 99 / now[name].objects)
        }
        harmed |= drops
        if drops:
            evidence[row.key] = "; ".join(
                f"{name} falls from {before[name].ap:.1f} to {now[name].ap:.1f} AP, "
                f"on {counted(now[name].objects, 'object')}"
                for name in sorted(drops, key=drops.__getitem__, reverse=True)[:5]
            )
    worst, *others = sorted(harmed, key=harmed.__getitem__, reverse=True) or [""]
    yield _finding(
        evidence,
        kind="class",
        title=f"A lower precision harms the class {worst}"
        + f" and {counted(len(others), 'other')}" * bool(others),
        cause="Rounding likely moves that class's scores or boxes, which a mean over all classes hides.",
        remedy="If the class matters, deploy a wider precision. For INT8, calibrate on more of it.",
    )


def _neighbours(rows: list[Row]) -> Iterator[Finding]:
    yield _finding(
        {
            row.key: f"{others.count} other process{'es' * (others.count > 1)} held {others.memory_mb:,} MB"
            for row in rows
            if (others := row.neighbours)
        },
        kind="neighbours",
        title="Another process was on the GPU",
        cause="If it was computing, it likely slowed these measurements and widened their tails.",
        remedy="Find it with nvidia-smi and compare again without it, unless production shares the GPU too.",
    )


def _stalls(rows: list[Row]) -> Iterator[Finding]:
    found: dict[str, LinesByRow] = {"plain": {}, "tuned": {}}
    for row in rows:
        if stalls := [call for call in slowest_first_calls(row) if call.stalls]:
            worst = max(stalls, key=lambda call: call.ms)
            every = f" of {format_sizes(stalled_sizes(row))}" if worst.size else ""
            one = f" of {format_sizes([worst.size])}" if worst.size else ""
            found["tuned" if row.mode == "tuned" else "plain"][row.key] = (
                f"at batch {format_batches(call.batch for call in stalls)}{every}; call {worst.call} "
                f"at batch {worst.batch}{one} took {number(worst.ms)} ms, "
                f"{times(worst.ratio)} times the warm median"
            )
    causes = dict.fromkeys(_STALL_CAUSES[key.backend] for key in found["plain"] if key.device == "cuda")
    yield _finding(
        found["plain"],
        kind="stall",
        title="Backends stall at new batch sizes when called in plain mode",
        cause=f"Likely causes: {'; '.join(causes) or 'memory and threads are set up on first use'}.",
        remedy="Use toolkit.load, which runs every size before it returns.",
    )
    yield _finding(
        found["tuned"],
        kind="stall",
        title="toolkit.load had a slow first call",
        cause="These sizes had already run, so other work on the machine likely delayed the call.",
        remedy="Compare again on an idle machine. A stall that stays at the same size is a fault in wtk.",
    )


def _pictures(rows: list[Row]) -> Iterator[Finding]:
    yield _finding(
        {
            row.key: f"{each.slowest} takes {number(each.slowest_ms)} ms at batch {each.batch}, "
            f"{times(each.slowest_ms / each.fastest_ms)} times as long as {each.fastest}"
            for row in rows
            if (each := row.uneven)
        },
        kind="pictures",
        title="A call's time depends on what is in the picture",
        cause="Likely NMS runs on the CPU, which takes longer where many boxes overlap.",
        remedy="Use toolkit.load on a GPU, which runs NMS there, or raise the threshold.",
    )


def _switching(rows: list[Row]) -> Iterator[Finding]:
    evidence = {}
    for row in rows:
        if len(row.batches) < 2 or len(row.mixed.samples_ms) < statistics.SWITCHING_CALLS:
            continue
        means = np.mean([np.mean(times.samples_ms) for times in row.batches])
        highs = (statistics.interval(times.samples_ms, np.mean)[1] for times in row.batches)  # slow, so lazy
        mixed = row.mixed
        if mixed.mean_ms > SWITCHING * means and mixed.mean_interval_ms[0] > np.mean(list(highs)):
            evidence[row.key] = (
                f"{number(mixed.mean_ms)} ms a call with the sizes in turn, {number(float(means))} ms with "
                f"each repeated ({mixed.mean_ms / means - 1:+.0%})"
            )
    yield _finding(
        evidence,
        kind="switching",
        title="Switching between batch sizes has a cost",
        cause="The backend likely plans its memory and kernels again whenever the shape changes.",
        remedy="Keep a context or a CUDA graph for each size, as toolkit.load does, or pad to one size.",
    )


def _no_faster(rows: list[Row], precision: Precision) -> LinesByRow:
    """Than the same configuration in the next wider precision that was measured."""
    by_name, evidence = {(row.backend, row.mode, row.precision): row for row in rows}, {}
    for row in (row for row in rows if row.precision == precision and not row.engine):
        wider = [each for each in wider_than(precision) if (row.backend, row.mode, each) in by_name]
        if wider:
            own, other = (each.mixed for each in alike(row, by_name[row.backend, row.mode, wider[0]]))
            tie = statistics.overlap(own.mean_interval_ms, other.mean_interval_ms)
            if tie or own.mean_ms * LEAST_GAIN > other.mean_ms:
                evidence[row.key] = (
                    f"{number(own.mean_ms)} ms a call, against {number(other.mean_ms)} in {wider[0].upper()}"
                )
    return evidence


def _int8(rows: list[Row]) -> Iterator[Finding]:
    evidence = _no_faster(rows, "int8")
    on_cpu = any(key.device == "cpu" for key in evidence)
    rival = "FP16" if any(row.precision == "fp16" for row in rows) else "FP32"
    yield _finding(
        evidence,
        kind="int8",
        title=f"INT8 is not faster than {rival}, or by under {LEAST_GAIN - 1:.0%}",
        cause="On the CPU, wtk has ONNX Runtime emulate INT8 in floating point."
        if on_cpu
        else "The time likely goes to the layers in FP16, to converting between the two, and to copies.",
        remedy="Use these rows to judge accuracy, and measure speed with trt on a GPU."
        if on_cpu
        else "Keep FP16, which is more accurate, or try larger batches.",
    )


def _fp16(rows: list[Row]) -> Iterator[Finding]:
    evidence = _no_faster(rows, "fp16")
    on_cpu = any(key.device == "cpu" for key in evidence)
    yield _finding(
        evidence,
        kind="fp16",
        title=f"FP16 is not faster than FP32, or by under {LEAST_GAIN - 1:.0%}",
        cause="The CPU likely emulates FP16."
        if on_cpu
        else "The time likely goes to launching kernels, casts and copies, which FP16 does not shorten.",
        remedy="Keep FP32 for these configurations"
        + ("." if on_cpu else ", or try CUDA graphs and larger batches."),
    )


def _cpu_nodes(rows: list[Row]) -> Iterator[Finding]:
    yield _finding(
        {
            row.key: ", ".join(f"{count} {operator}" for operator, count in row.cpu_operators.items())
            for row in rows
            if row.cpu_operators
        },
        kind="cpu-nodes",
        title="ONNX Runtime leaves nodes on the CPU",
        cause="Shape arithmetic there likely costs little; any other node likely adds copies and a wait.",
        remedy="Replace these operators in the model, or deploy trt, which runs the whole graph on the GPU.",
    )


def _cold_start(rows: list[Row]) -> Iterator[Finding]:
    by_phase: dict[str, LinesByRow] = defaultdict(dict)
    for row in [row for row in rows if row.mode == "tuned"] or rows:
        if row.cold and (total := row.cold.ready_s) >= SLOW_START_S:
            phase, seconds = max(phases(row.cold).items(), key=lambda item: item[1])
            if seconds > total / 2:
                by_phase[phase][row.key] = f"{number(seconds)} of {number(total)} s"
    for phase, evidence in by_phase.items():
        title = f"The {phase} phase dominates the cold start"
        yield _finding(evidence, kind="cold-start", title=title, remedy=_PHASE_REMEDIES[phase])


def _empty_caches(rows: list[Row]) -> Iterator[Finding]:
    evidence = {}
    for row in rows:
        seconds, what = 0.0, ""
        if first := row.first_start:
            seconds, what = first.ready_s, f"{number(first.ready_s)} s"
        elif work := row.compilation:
            processes = counted(work.processes, "process", "es")
            seconds, what = (
                work.seconds,
                f"compiling its kernels took {number(work.seconds)} s in {processes}",
            )
        if row.cold and seconds > 2 * row.cold.ready_s + SLOW_START_S:
            evidence[row.key] = f"{what}, against {number(row.cold.ready_s)} s for a restart"
    yield _finding(
        evidence,
        kind="cold-start",
        title="A start with empty caches is far slower than a restart",
        cause="The difference is likely the compiling of kernels.",
        remedy="Ship the package with its .kernels file, filled on the same GPU model and driver, and keep "
        "~/.nv/ComputeCache between containers.",
    )


def _copies(rows: list[Row]) -> Iterator[Finding]:
    evidence = {}
    for row in rows:
        timed = [*row.batches, *(times for each in row.sizes for times in each.batches)]
        shares = [(1 - t.device_p50_ms / t.p50_ms, t.batch, t.p50_ms) for t in timed if t.device_p50_ms]
        if shares and max(shares)[0] >= OUTSIDE_GPU:
            share, batch, whole = max(shares)
            evidence[row.key] = (
                f"{number(share * whole)} of {number(whole)} ms at batch {batch} ({share:.0%})"
            )
    yield _finding(
        evidence,
        kind="copies",
        title="Much of a call is spent outside the GPU's own work",
        cause="Most of that is likely copying the images to pinned memory and on to the GPU.",
        remedy="Use a smaller --size, or run two processes so that one copies while the other computes.",
    )
