"""Single requests at Poisson times: through `submit`, beside MLPerf's generator, and through Triton."""

import base64
import csv
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import toolkit
from benchmarks import starting
from benchmarks.memory import growth_mb
from benchmarks.triton_server import serving
from toolkit.accuracy.matching import THRESHOLD
from toolkit.analysis.loads import deciding, holds, is_late
from toolkit.compare.load_worker import run_trial
from toolkit.errors import WtkError
from toolkit.images.finding import find_images
from toolkit.measure import arrivals
from toolkit.package.folder import open_package
from toolkit.records.formatting import number
from toolkit.records.schema import Load
from toolkit.runtime.gpu.cuda import probe
from toolkit.runtime.preparing import prepare_input
from toolkit.soak.sensors import Sensors

HEADERS = [
    "YOLOv5s 640, under load",
    "Requests a second",
    "p50, ms",
    "p99, ms",
    "Mean batch",
    "Sent late, ms",
]
GOALS = {"arrays": (3800, 5), "JPEG bytes": (4000, 10)}  # a rate, and the p99 in ms
_OVERLOAD_S = 60
_CALLERS = 1, 256  # so many that no instance waits for them
_TRITON_GOAL = 3000
_HALF = GOALS["arrays"][0] / 2


def _items(job):
    paths, manifest = find_images(Path(job["images"])), open_package(Path(job["folder"])).manifest
    arrays = [np.array(prepare_input(path, manifest)[0]) for path in paths]
    return {"arrays": arrays, "JPEG bytes": [path.read_bytes() for path in paths]}


def first_seconds(job, progress):
    """The p99 of the first two seconds after `load`, and the median of those of the next three such spans."""
    name = job["input"]
    items, rate = _items(job)[name], GOALS[name][0] / 2
    with toolkit.load(job["folder"], "trt", precision="fp16") as detector:
        trial = arrivals.send(detector.submit, items, rate, 8, lambda: progress("sending"))
    first, *later = (1000 * np.percentile(part, 99) for part in np.array_split(trial.done - trial.due, 4))
    yield {f"first_ms of {name}": (float(first), float(np.median(later)))}


def own(job, progress):
    items, highest = _items(job), {}
    with toolkit.load(job["folder"], "trt", precision="fp16") as detector:

        def run(name, seconds, rate):
            return run_trial(detector, items[name], rate, seconds, THRESHOLD, progress)

        for name, (rate, limit) in GOALS.items():
            yield {name: run(name, 8, rate)}
            loads = arrivals.search(
                functools.partial(run, name, 2), functools.partial(holds, limit_ms=limit), 3 * rate
            )
            highest[name] = deciding(loads, limit)
            yield {f"{name}, highest": highest[name]}
        yield {"arrays, at half": run("arrays", 8, _HALF)}
        yield {"loadgen_p99_ms": _loadgen(detector, items["arrays"], Path(job["scratch"]))}
        yield {
            "overload": _overload(detector, items["arrays"], highest["arrays"].rate, _OVERLOAD_S, progress)
        }


def _loadgen(detector, items, scratch):
    import mlperf_loadgen as loadgen

    errors = []

    def complete(query, future):
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])
        errors.extend(filter(None, [future.exception()]))

    def issue(queries):
        for query in queries:
            detector.submit(items[query.index]).add_done_callback(functools.partial(complete, query.id))

    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.min_duration_ms, settings.min_query_count = _HALF, 8000, 1000
    logs.log_output.outdir, logs.enable_trace = str(scratch), False
    system = loadgen.ConstructSUT(issue, tuple)
    library = loadgen.ConstructQSL(len(items), len(items), len, len)
    loadgen.StartTestWithLogSettings(system, library, settings, logs)
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    if errors:
        raise errors[0]
    lines = (scratch / "mlperf_log_summary.txt").read_text().splitlines()
    return (
        next(int(line.split(":")[1]) for line in lines if line.startswith("99.00 percentile latency")) / 1e6
    )


def _overload(detector, items, highest, seconds, progress):
    """Twice the highest rate. The median at half of that is taken before, and from a second after."""
    sensors, readings = Sensors(probe()[0] and probe()[0].uuid), []
    sensors.follow(os.getpid())

    def normal():
        trial = arrivals.send(detector.submit, items, highest / 2, 2, tuple)
        return 1000 * float(np.nanmedian(trial.done - trial.due))

    before = normal()
    trial = arrivals.send(
        detector.submit,
        items,
        2 * highest,
        seconds,
        lambda: readings.append(sensors.read()) or progress("overloading"),
    )
    time.sleep(max(0, 1 - (np.nanmax(trial.done) - trial.sent[-1])))
    early = readings[min(1, len(readings) - 1)]
    return {
        "medians_ms": (before, normal()),
        "rate": len(trial.sent) / trial.sent[-1],
        "refused": float(np.isnan(trial.done).mean()),
        "growth_mb": list(growth_mb(early, readings[-1]).values()),
    }


def triton(job, progress):
    scratch, files = Path(job["scratch"]), _items(job)["JPEG bytes"]
    write = ["triton", job["folder"], "-o", scratch / "repository", "--name", "yolo"]
    steps = [
        {"image": {"content": {"b64": base64.b64encode(each).decode()}, "shape": [len(each)]}}
        for each in files
    ]
    (scratch / "files.json").write_text(json.dumps({"data": steps}))
    try:
        subprocess.run([sys.executable, "-m", "toolkit", *write], check=True)
        with serving(scratch / "repository", scratch / "triton.log") as (_, address):
            for callers in _CALLERS:
                progress(f"running perf_analyzer with {callers} callers")
                yield {f"triton {callers}": _analyse(address, callers, scratch)}
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        raise WtkError(f"Triton was not measured: {error}") from error


def _analyse(address, callers, scratch):
    """Requests a second, and their p50 and p99 in ms."""
    flags = f"-m yolo -i grpc -u {address} --concurrency-range {callers} --percentile 99"
    flags += " --measurement-interval 1000 --stability-percentage 999"  # three windows, then stop
    paths = "--input-data", scratch / "files.json", "-f", scratch / "triton.csv"
    subprocess.run(["perf_analyzer", *flags.split(), *paths], check=True, timeout=120)
    (line,) = csv.DictReader((scratch / "triton.csv").read_text().splitlines())
    keys = {"Inferences/Second": 1, "p50 latency": 1000, "p99 latency": 1000}
    return [float(line[key]) / unit for key, unit in keys.items()]


def _with_loads(found):
    """As they were before they were saved."""
    return {
        name: Load.model_validate(each) if name.startswith(tuple(GOALS)) else each
        for name, each in found.items()
    }


def rows(found):
    for name, load in _with_loads(found).items():
        if isinstance(load, Load):
            mean = sum(size * count for size, count in load.batches.items()) / sum(load.batches.values())
            yield [name, *map(number, (load.rate, load.p50_ms, load.p99_ms, mean, load.late_ms))]
        elif name.startswith("triton"):
            yield [f"Triton, concurrency {name.split()[1]}", *map(number, load), "-", "-"]


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    found = _with_loads(found)
    for failure in found.get("failures", ()):
        yield "Under load", failure, "runs", False
    if seconds := found.get("start_s"):
        most = starting.LIMITS_S["gpu"]
        yield "From process start to ready", f"{seconds:.2f} s", f"{most} s", seconds <= most
    for name, (rate, limit) in GOALS.items():
        if load := found.get(name):
            measured = f"{load.p99_ms:.2f} ms" + ", sent late" * is_late(load, limit)
            yield f"The p99 of {name} at {rate:,} a second", measured, f"{limit} ms", holds(load, limit)
    if theirs := found.get("loadgen_p99_ms"):
        ours = found["arrays, at half"].p99_ms
        measured = f"{ours:.2f} and {theirs:.2f} ms"
        yield (
            f"The p99 at {_HALF:,.0f} a second: wtk's, and MLPerf's",
            measured,
            "within 20%",
            abs(ours / theirs - 1) <= 0.2,
        )
    for name in GOALS:
        if pair := found.get(f"first_ms of {name}"):
            measured = f"{pair[0]:.2f} and {pair[1]:.2f} ms"
            yield (
                f"The p99 of {name}: the first 2 s, and later",
                measured,
                "within 1.5",
                pair[0] <= 1.5 * pair[1],
            )
    if figures := found.get(f"triton {_CALLERS[-1]}"):
        yield (
            "Triton with JPEGs",
            f"{figures[0]:,.0f} a second",
            f"{_TRITON_GOAL:,}",
            figures[0] >= _TRITON_GOAL,
        )
    if run := found.get("overload"):
        name, (before, after), (host, gpu) = (
            f"{run['rate']:,.0f} arrays a second",
            run["medians_ms"],
            run["growth_mb"],
        )
        yield f"{name}: refused", f"{run['refused']:.0%}", "some", run["refused"] > 0
        yield (
            f"{name}: growth in host and GPU memory",
            f"{host:.1f} and {gpu:.0f} MB",
            "none",
            max(host, gpu) < 1,
        )
        yield (
            f"{name}: the median before, and a second after",
            f"{before:.2f} and {after:.2f} ms",
            "within 20%",
            after <= 1.2 * before,
        )
