"""How soon `wtk compare` has a verdict from an empty folder, and whether `--thorough` agrees with it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time

from toolkit.errors import WtkError
from toolkit.records.formatting import clock
from toolkit.records.reader import read_report

LIMITS_S = {
    "detr": {"provisional verdict": 180, "whole report": 360},
    "yolo640": {"whole report": 300},
    "yolox": {"provisional verdict": 60, "whole report": 180},
}
_NAMES = {"detr": "DETR", "yolo640": "YOLOv5s 640", "yolox": "YOLOX-nano"}
_CANDIDATES_LIMIT_S = 300


def _compare(*arguments):
    """Seconds to each of its two moments, with no help from kernels that earlier parts compiled."""
    command, started, took = [sys.executable, "-m", "toolkit", "compare", *arguments], time.monotonic(), {}
    with (
        tempfile.TemporaryDirectory() as cache,
        subprocess.Popen(
            list(map(str, command)),
            stdout=sys.stderr,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"CUDA_CACHE_PATH": cache},
        ) as run,
    ):
        for line in run.stderr:
            print(clock(seconds := time.monotonic() - started), line, end="", file=sys.stderr)
            if line.startswith("Provisional"):
                took.setdefault("provisional verdict", seconds)
    if run.returncode:
        raise WtkError(f"wtk compare ended with status {run.returncode}.")
    return took | {"whole report": time.monotonic() - started}


def from_nothing(model, folder, inputs):
    """`model` has the options of the export, and `inputs` those for the images."""
    shutil.rmtree(folder, ignore_errors=True)
    return _compare(*model, "-o", folder, *inputs)


def against_thorough(model, folder, inputs):
    if not (folder / "report.json").exists():
        from_nothing(model, folder, inputs)
    # No plain row is ever recommended, and they take most of the time.
    _compare(folder, "-o", folder / "thorough", *inputs, "--thorough", "--modes", "tuned")
    quick, thorough = read_report(folder), read_report(folder / "thorough")
    rows = {row.key: row for row in quick.measured}
    apart = {
        row.name: max(
            abs(one.p50_ms / other.p50_ms - 1)
            for one, other in zip(rows[row.key].batches, row.batches, strict=True)
        )
        for row in thorough.measured
        if not rows[row.key].partial
    }
    winners = [each.recommended.name if each.recommended else "none" for each in (quick, thorough)]
    return {"winners": winners, "medians_apart": apart}


def targets(results):
    """Each as its name, what was measured, the target, and whether it is met."""
    for key, found in results.items():
        model = _NAMES[key]
        if "failure" in found:
            yield f"{model}, compare", found["failure"], "runs", False
        for moment, limit in LIMITS_S[key].items():
            if seconds := found.get(moment):
                yield f"{model}, the {moment}", clock(seconds), clock(limit), seconds <= limit
        if winners := found.get("winners"):
            is_same = winners[0] == winners[1] != "none"
            yield f"{model}, the verdict, and that of --thorough", " and ".join(winners), "the same", is_same
            if (apart := found["medians_apart"].get(winners[0])) is not None:
                yield f"{model}, the winner's medians against --thorough", f"{apart:.1%}", "5%", apart <= 0.05


def among_candidates(work, images, annotations, yolox):
    """DETR at two input sizes, and YOLOX-nano."""
    shutil.rmtree(folder := work / "candidates", ignore_errors=True)
    flags = "--sweep", "480,640", "--images", images, "--annotations", annotations, "--p99", "5ms"
    return _compare("facebook/detr-resnet-50", yolox, "-o", folder, *flags)


def targets_of_candidates(found):
    seconds, most = found["whole report"], _CANDIDATES_LIMIT_S
    yield "A choice among three candidates", clock(seconds), clock(most), seconds <= most
