"""Preparing each model's package, and giving each contestant the GPU in turn."""

import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import (
    cameras,
    crowds,
    discs,
    endurance,
    load,
    media,
    mosaics,
    sizes,
    tasks,
    tiles,
    verdict,
    workers,
)
from benchmarks.peers import PEERS
from toolkit.accuracy.matching import match_results
from toolkit.engine.run import build_engine
from toolkit.errors import WtkError
from toolkit.images.finding import find_images
from toolkit.measure import inputs
from toolkit.package.batches import parse_batches
from toolkit.package.folder import open_package
from toolkit.system.subprocesses import follow_worker, run_worker

SCRIPTS = Path(__file__).parent.parent
MODELS = {"yolo320": ("YOLOv5s 320", 320), "yolo640": ("YOLOv5s 640", 640), "detr": ("DETR 800", 800)}
_SIZED = {"yolo-auto": "auto", "detr-two": sizes.DETR_SIZES, "detr-tiles": tiles.DETR_SIZE}
# It times convolution algorithms as it warms up, so it must have the GPU to itself by then.
_WARMS_ALONE = "ONNX Runtime CUDA"
_NEEDS_NO_ENGINE = "torch.compile"  # and compiles for minutes


def say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def _run(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise WtkError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")


def export(key, work):
    folder, size = work / key, _SIZED.get(key) or MODELS[key][1]
    if not (folder / "manifest.json").exists():
        source = ["facebook/detr-resnet-50"]
        if key == "yolo-auto":
            # The untrained weights are scaled to the bundled photographs, and fail export's checks on others.
            frames = media.as_1080p(None, work / "frames")
            source = [export("yolo640", work).with_suffix(".pt"), "--trust-pickle", "--images", frames]
        elif key.startswith("yolo"):
            source = [work / f"{key}.pt", "--trust-pickle"]
            if not source[0].exists():
                _run(SCRIPTS / "make-yolov5s", source[0], size)
        if key.startswith("yolo"):
            source += ["--iou", 0.45]  # at 0.7, untrained weights give piles of boxes that rounding reorders
        _run("-m", "toolkit", "export", *source, "-o", folder, "--size", size, "--precision", "fp16")
        say(f"{key}: exported")
    return folder


def built(key, work):
    folder = export(key, work)
    for variant in range(len(open_package(folder).manifest.variants)):
        build_engine(folder, "fp16", range(1, 9), variant=variant)
    return folder


def prepare(key, work):
    for mode in ("plain", "tuned"):
        if build_engine(work / key, "fp16", range(1, 9), mode)[1]:
            say(f"{key}: built the {mode} engine")


def start_s(folder, decode="cpu"):
    """The first of the three fills the driver's cache, and Python's, which some images turn off."""
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode")}
    starts = [run_worker(workers.start, (folder, decode), patience_s=900, env=bytecode) for _ in range(3)]
    say(f"{folder.name}: started in {', '.join(f'{each:.2f}' for each in starts)} s")
    return median(starts)


class Contest:
    """One model's contestants. A peer warms up as soon as it enters, and then waits for its turn."""

    def __init__(self, key, work, names, images, annotations, calls):
        self.key, self._package, self._scratch = key, open_package(work / key), work / f"{key}-run"
        self._images, self._annotations, self._calls = images, annotations, calls
        self._peers = [name for name in names if key != "detr" or not name.startswith("Ultralytics")]
        self._found = {name: {} for name in ("wtk", *self._peers)}
        self._warm = {name: threading.Event() for name in self._found}
        self._entered = {}
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        samples = list(map(str, find_images(images)))
        inputs.write_pool(self._scratch / "pool.npz", self._package.manifest, samples, 8)

    def _contest(self, name):
        found, scratch = self._found[name], self._scratch

        def receive(item):
            found.update(item)
            self._warm[name].set()

        # Untrained YOLO has no mAP. Both of these run one engine, so they show what the runtime does to it.
        is_scored = self._annotations and self.key == "detr" and name in ("wtk", "Polygraphy, wtk's engine")
        job = {"folder": self._package.folder, "pool": scratch / "pool.npz", "images": self._images}
        job |= {"name": name, "results": scratch / f"{name}.boxes", "turn": scratch / f"{name}.turn"}
        job = {key: str(value) for key, value in job.items()}
        job |= {"annotations": str(self._annotations) if is_scored else None, "calls": self._calls}
        try:
            follow_worker(workers.own if name == "wtk" else workers.peer, job, receive, patience_s=900)
        except WtkError as error:
            found["failed"] = str(error)
        finally:
            self._warm[name].set()
        say(f"{self.key}: {name}: {found.get('failed', 'done')}")

    def enter(self, names):
        for name in names:
            if name in self._found and name not in self._entered:
                # A daemon, so that Ctrl-C ends the run and its workers.
                self._entered[name] = threading.Thread(target=self._contest, args=[name], daemon=True)
                self._entered[name].start()

    def wait_until_warm(self):
        for name in self._entered:
            self._warm[name].wait()
            say(f"{self.key}: {name}: warm")

    def measure(self):
        """Each contestant's figures, by its name."""
        found = self._found
        for name in (*self._peers, "wtk"):
            (self._scratch / f"{name}.turn").touch()
            self.enter([name])
            self._entered[name].join()

        def boxes(name):
            return inputs.read_results(self._scratch / f"{name}.boxes", self._package.manifest)

        for name in self._peers:
            if "failed" not in found[name] | found["wtk"]:
                found[name]["matched"] = match_results(boxes("wtk"), boxes(name)).matched
        return found


def warm_up(contests, work):
    """This is mostly compiling on the CPU, so it overlaps. Nothing is timed until all of it is over."""
    for contest in contests:
        contest.enter([_NEEDS_NO_ENGINE])
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda contest: prepare(contest.key, work), contests))
    for contest in contests:
        contest.enter(name for name in PEERS if name != _WARMS_ALONE)
    for contest in contests:
        contest.wait_until_warm()


def beside_peers(work, models, names, images, annotations, calls):
    """Only the first model makes the `calls` that check memory."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda key: export(key, work), models))
    contests = [
        Contest(key, work, names, images, annotations, 0 if index else calls)
        for index, key in enumerate(models)
    ]
    warm_up(contests, work)
    return {contest.key: contest.measure() for contest in contests}


def from_media(work, images, annotations):
    """YOLOv5s 640 from files, video and GPU memory. With annotations, DETR's mAP by each decoder."""
    folder = built("yolo640", work)
    media.make_inputs(images, work / "media")
    job = {
        "folder": folder,
        "images": images,
        "inputs": work / "media",
        "annotations": annotations,
    }
    job["detr"] = annotations and export("detr", work)
    return _follow([media.own, media.peers, *[media.accuracy] * bool(annotations)], job)


def input_sizes(work, images, annotations):
    """YOLOv5s on 1080p frames with --size auto. With annotations, DETR at two sizes."""
    media.make_inputs(images, work / "media")
    job = {"square": built("yolo640", work), "auto": built("yolo-auto", work), "frames": work / "media/1080p"}
    if not annotations:
        return _follow([sizes.yolo], job)
    job |= {"detr": built("detr-two", work), "images": images, "annotations": annotations}
    found = _follow([sizes.yolo, sizes.detr, sizes.transformers_alone], job)
    starts = (run_worker(sizes.start, job | {"count": count}, patience_s=900) for count in (1, 2))
    return found | {"starts": list(starts)}


def by_task(work):
    def built_for(task):
        folder = work / f"yolo11s-{task}"
        # Each IoU leaves few pairs of these untrained boxes near it, where rounding would decide.
        flags = ("--trust-pickle", "--iou", 0.7 if task == "obb" else 0.45, "--precision", "fp16")
        if not (folder / "manifest.json").exists():
            _run("-m", "toolkit", "export", folder.with_suffix(".pt"), "-o", folder, *flags)
        build_engine(folder, "fp16", [1])
        return folder

    for task in tasks.CLASSES:
        if not (path := work / f"yolo11s-{task}.pt").exists():
            tasks.write_checkpoint(task, path)
    with ThreadPoolExecutor() as pool:
        folders = dict(zip(tasks.CLASSES, pool.map(built_for, tasks.CLASSES), strict=True))
    return _follow([tasks.own], folders)


def in_crowds(work, images):
    if not ((folder := work / "discs") / "manifest.json").exists():
        weights, flags = discs.trained(work / "discs-training"), ("--trust-pickle", "--precision", "fp16")
        _run("-m", "toolkit", "export", weights, "-o", folder, "--size", discs.SIDE, *flags)
    build_engine(folder, "fp16", [1])
    job = {"yolo": built("yolo640", work), "discs": folder, "images": images}
    return _follow([crowds.photographs, crowds.crowd], job)


def _built_yolox(work, yolox):
    if not ((folder := work / "yolox") / "manifest.json").exists():
        _run("-m", "toolkit", "export", yolox, "-o", folder, "--precision", "fp16")
    build_engine(folder, "fp16", range(1, 9))
    return folder


def enduring(work, images, yolox):
    return _follow([endurance.run], {"yolox": _built_yolox(work, yolox), "images": images})


def in_tiles(work, images, annotations, yolox):
    job = {"mosaics": mosaics.write(images, annotations, work / "mosaics")}
    build_engine(detr := export("detr-tiles", work), "fp16", tiles.BATCHES)
    both = [tiles.own, tiles.sahi_with_the_engine]
    found = {"DETR": _follow([*both, tiles.sahi_with_transformers], job | {"folder": detr})}
    return found | (
        {"YOLOX-nano": _follow(both, job | {"folder": _built_yolox(work, yolox)})} if yolox else {}
    )


def under_load(work, images):
    (scratch := work / "load").mkdir(exist_ok=True)
    job = {"folder": built("yolo640", work), "images": images, "scratch": scratch}
    found = _follow([load.own, load.triton], job)
    for name in load.GOALS:  # each in a process that has just started
        first = _follow([load.first_seconds], job | {"input": name})
        found |= first | {"failures": found["failures"] + first["failures"]}
    return found | {"start_s": start_s(job["folder"], "gpu")}


def with_cameras(work, images):
    media.make_inputs(images, work / "media")
    job = {"folder": built("yolo640", work), "clip": cameras.make_clip(work / "media")}
    return _follow([cameras.played, cameras.cut_off, cameras.ultralytics], job)


def verdicts(measure, work, models, images, annotations, yolox):
    """What `measure` finds for each model that has a limit."""
    found, trained = {}, {"detr": "facebook/detr-resnet-50", "yolox": yolox}
    for key in (key for key in verdict.LIMITS_S if key in models or (key == "yolox" and yolox)):
        if key in trained:
            model = [trained[key]]
            given = ["--images", images, *["--annotations", annotations] * bool(annotations)]
        else:  # its untrained weights suit only the bundled photographs
            model, given = [export(key, work).with_suffix(".pt"), "--trust-pickle", "--iou", 0.45], []
        try:
            found[key] = measure(model, work / f"{key}-verdict", given)
        except WtkError as error:
            found[key] = {"failure": str(error)}
        say(f"{key}: {found[key]}")
    return found


def _fresh_copy(exported, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(
        exported, folder, ignore=shutil.ignore_patterns("*.engine", "*.kernels", "*.timing")
    )


def starts(work):
    """YOLOv5s 320, until it serves sizes 1 to 8, with engines that pad more and more of those."""
    found, exported = {}, export("yolo320", work)
    for batches in "1-8", "1,2,4,8", "8":
        if not (folder := work / f"start-{batches}").exists():
            _fresh_copy(exported, folder)
        build_engine(folder, "fp16", parse_batches(batches))
        found[batches] = {decode: start_s(folder, decode) for decode in ("cpu", "gpu")}
    return found


def _follow(parts, job):
    found = {"failures": []}
    for part in parts:
        try:
            follow_worker(part, job, lambda item: found.update(item) or say(item), patience_s=900)
        except WtkError as error:
            found["failures"].append(str(error))
    return found


def ranges(work):
    """A short and a long range of sizes, each built from nothing and alone."""
    found, exported = {}, export("yolo320", work)
    for largest in (8, 80):
        folder = _fresh_copy(exported, work / f"range-{largest}")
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
