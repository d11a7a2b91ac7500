"""Several input sizes: what they keep of DETR's accuracy, what each costs, and what `auto` gains a YOLO."""

import time
from pathlib import Path
from statistics import median

import numpy as np

import toolkit
from benchmarks.media import rate
from benchmarks.replay import load_open
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.matching import WEAKEST
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.measure import sampling, telemetry
from toolkit.package.folder import open_package
from toolkit.package.sizes import format_sizes, parse_sizes
from toolkit.records.formatting import number
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.subprocesses import birth

DETR_SIZES = "800x1120,1120x800"
HEADERS = ["Input sizes", "Measured"]
_BUDGET = sampling.Effort(least=30, enough=100, most=1000, settle_s=0.5, limit_s=1)


def _truth(job):
    images = find_images(Path(job["images"]))
    manifest = open_package(Path(job["detr"])).manifest
    return images, GroundTruth(read_annotations(Path(job["annotations"]), images), manifest)


def transformers_alone(job, progress):
    """DETR's mAP with none of wtk's resizing, routing or decoding."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    torch.backends.cudnn.allow_tf32 = False
    name, (images, truth), (wide, tall) = "facebook/detr-resnet-50", _truth(job), parse_sizes(DETR_SIZES)
    model = AutoModelForObjectDetection.from_pretrained(name).cuda().eval()
    processor = AutoImageProcessor.from_pretrained(name)

    @torch.no_grad()
    def detect(path, at_sizes):
        progress("running transformers")
        image = Image.open(path).convert("RGB")
        size = dict(zip(("height", "width"), wide if image.width >= image.height else tall, strict=True))
        inputs = processor(images=image, return_tensors="pt", **{"size": size} if at_sizes else {})
        (found,) = processor.post_process_object_detection(
            model(**inputs.to("cuda")), WEAKEST, [image.size[::-1]]
        )
        return toolkit.Detections(*(found[key].cpu().numpy() for key in ("boxes", "scores", "labels")))

    for key, at_sizes in ("own processor", False), ("same sizes", True):
        yield {key: truth.mean_ap(detect(path, at_sizes) for path in images)}


def start(job, progress):
    """Seconds from process start, and the GPU's memory, with the first `count` sizes."""
    uuid, sizes = probe()[0].uuid, parse_sizes(DETR_SIZES)[: job["count"]]
    before = telemetry.used_mb(uuid)
    with toolkit.load(job["detr"], "trt", precision="fp16", decode="cpu", sizes=sizes):
        return time.monotonic() - birth.spawned_at, telemetry.used_mb(uuid) - before


def detr(job, progress):
    images, truth = _truth(job)
    with toolkit.load(job["detr"], "trt", precision="fp16") as detector:
        stacks = [np.full((8, *size, 3), 99, np.uint8) for size in detector.sizes]
        calls = [stack[:batch] for stack in stacks for batch in range(1, 9)]
        first = [sampling.timed_ms(detector, batch) for batch in calls]
        warm = [median(sampling.timed_ms(detector, batch) for _ in range(20)) for batch in calls]
        yield {"first_over_warm": max(np.divide(first, warm)), "warm_ms": [warm[at] for at in (0, 7, 8, 15)]}
        yield {"map": truth.mean_ap(detector.stream(images, WEAKEST))}
        yield {"files_per_s": rate(detector.stream, images, 800)[0]}


def yolo(job, progress):
    paths = find_images(Path(job["frames"]))
    frames = [np.array(read_image(path)) for path in paths[:16]]
    for name in "square", "auto":
        detector, backends = load_open(job[name], decodes=True)
        with detector:
            gpu_ms = [median(backends.at(0).device_ms(batch) for _ in range(50)) for batch in (1, 8)]
            calls = [
                median(
                    sampling.sample(lambda size, run=detector: run(frames[:size]), [batch], _BUDGET, tuple)
                )
                for batch in (1, 8)
            ]
            files = rate(detector.stream, paths, 2000)[0]
            yield {name: (format_sizes(detector.sizes), gpu_ms, calls, files)}


def rows(found):
    def listed(values):
        return "; ".join(map(number, values))

    for size, gpu_ms, calls, files in (found[name] for name in ("square", "auto") if name in found):
        yield [f"YOLOv5s {size}, GPU only at batch 1; 8, ms", listed(gpu_ms)]
        yield [f"YOLOv5s {size}, a call on 1; 8 frames of 1080p, ms", listed(calls)]
        yield [f"YOLOv5s {size}, 1080p files a second", number(files)]
    if "files_per_s" in found:
        yield [f"DETR {DETR_SIZES}, batch 1; 8 at each, ms", listed(found["warm_ms"])]
        yield [f"DETR {DETR_SIZES}, files a second", number(found["files_per_s"])]
    for count, figures in enumerate(found.get("starts", ()), 1):
        yield [f"DETR with {count} of its sizes: start, s; GPU memory, MB", listed(figures)]
    if "own processor" in found:
        yield ["DETR's mAP in transformers, with its own processor", f"{found['own processor']:.2f}"]


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    for failure in found.get("failures", ()):
        yield "Input sizes", failure, "runs", False
    if "map" in found and "same sizes" in found:
        ours, theirs = found["map"], found["same sizes"]
        name = f"DETR's mAP at {DETR_SIZES}: wtk in FP16, and transformers"
        yield name, f"{ours:.2f} and {theirs:.2f}", "within 0.3", abs(ours - theirs) <= 0.3
    if ratio := found.get("first_over_warm"):
        yield (
            "DETR's worst first call at any size and batch, over its warm median",
            f"{ratio:.2f}",
            "2",
            ratio <= 2,
        )
