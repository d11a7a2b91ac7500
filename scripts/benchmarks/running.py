"""Preparing each model's package, and giving each contestant the GPU in turn."""

import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.peers import PEERS
from toolkit.accuracy.matching import match_results
from toolkit.engine.building import build_engine
from toolkit.errors import WtkError
from toolkit.images import find_images
from toolkit.measure import inputs
from toolkit.package import open_package
from toolkit.workers import run_worker

SCRIPTS = Path(__file__).parent.parent
MODELS = {"yolo320": ("YOLOv5s 320", 320), "yolo640": ("YOLOv5s 640", 640), "detr": ("DETR 800", 800)}
# It times convolution algorithms as it warms up, so it must have the GPU to itself by then.
_WARMS_ALONE = "ONNX Runtime CUDA"


def say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def _run(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise WtkError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")


def export(key, work):
    folder, size = work / key, MODELS[key][1]
    if not (folder / "manifest.json").exists():
        source = ["facebook/detr-resnet-50"]
        if key != "detr":
            source = [work / f"{key}.pt", "--trust-pickle"]
            if not source[0].exists():
                _run(SCRIPTS / "make-yolov5s", source[0], size)
        _run("-m", "toolkit", "export", *source, "-o", folder, "--size", size, "--precision", "fp16")
        say(f"{key}: exported")
    return folder


def prepare(key, work):
    folder = export(key, work)
    for mode in ("plain", "tuned"):
        if build_engine(folder, "fp16", range(1, 9), mode)[1]:
            say(f"{key}: built the {mode} engine")


def _work(target, job, **options):
    return run_worker(f"benchmarks.workers:{target}", job, patience_s=900, **options)


def start_s(folder):
    return median(_work("start", {"folder": str(folder)}) for _ in range(3))


def measure(key, work, names, images, annotations, calls):
    """Each contestant's figures, by its name."""
    package, scratch = open_package(work / key), work / f"{key}-run"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    inputs.write_pool(scratch / "pool.npy", package.manifest, list(map(str, find_images(None))), 8)
    names = [name for name in names if key != "detr" or not name.startswith("Ultralytics")]
    found = {name: {} for name in ("wtk", *names)}
    warm = {name: threading.Event() for name in found}

    def contest(name):
        def receive(item):
            found[name].update(item)
            warm[name].set()

        # Untrained YOLO has no mAP. Both of these run one engine, so they show what the runtime does to it.
        is_scored = annotations and key == "detr" and name in ("wtk", "Polygraphy, wtk's engine")
        job = {"folder": package.folder, "pool": scratch / "pool.npy", "images": images, "name": name}
        job |= {"results": scratch / f"{name}.boxes", "turn": scratch / f"{name}.turn"}
        job = {key: str(value) for key, value in job.items()}
        job |= {"annotations": str(annotations) if is_scored else None, "calls": calls}
        try:
            _work("own" if name == "wtk" else "peer", job, receive=receive)
        except WtkError as error:
            found[name]["failed"] = str(error)
        finally:
            warm[name].set()
        say(f"{key}: {name}: {found[name].get('failed', 'done')}")

    # Warming up is mostly compiling on the CPU, so it overlaps. Nothing is timed until all of it is over.
    together = [name for name in names if name != _WARMS_ALONE]
    with ThreadPoolExecutor(len(PEERS)) as pool:
        running = {name: pool.submit(contest, name) for name in together}
        try:
            for name in together:
                warm[name].wait()
                say(f"{key}: {name}: warm")
            for name in together:
                (scratch / f"{name}.turn").touch()
                running[name].result()
        finally:
            for name in names:
                (scratch / f"{name}.turn").touch()
    for name in (name for name in found if name not in together):
        contest(name)
    if key == "yolo320":
        found["wtk"]["start_s"] = start_s(package.folder)

    def boxes(name):
        return inputs.read_results(scratch / f"{name}.boxes", package.manifest)

    for name in names:
        if "failed" not in found[name] | found["wtk"]:
            found[name]["matched"] = match_results(boxes("wtk"), boxes(name)).matched
    return found


def ranges(work):
    """A short and a long range of sizes, each built from nothing and alone."""
    found, exported = {}, export("yolo320", work)
    for largest in (8, 80):
        folder = work / f"range-{largest}"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("*.engine", "*.kernels", "*.timing"))
        started = time.monotonic()
        engine, _ = build_engine(folder, "fp16", range(1, largest + 1))
        seconds = time.monotonic() - started
        found[str(largest)] = {
            "build time": seconds,
            "engine size": engine.plan.bytes,
            "load time": start_s(folder),
        }
        say(f"1-{largest}: {found[str(largest)]}")
    return found
