"""Mosaics in tiles, by wtk and by SAHI: mAP, the time for one picture, and pictures a second."""

import time
from pathlib import Path
from statistics import median

import numpy as np

import toolkit
from benchmarks.media import rate
from benchmarks.replay import load_open
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.images.decoding import upright_size
from toolkit.images.finding import find_images
from toolkit.images.tiling import Tiling, grid_of
from toolkit.measure import sampling
from toolkit.package.folder import open_package
from toolkit.records.formatting import number

TILE, DETR_SIZE, BATCHES = (480, 640), "800x1088", (1, 2, 4, 8)
HEADERS = ["In tiles of 480x640", "mAP", "A picture, ms", "Pictures a second"]
_WEAKEST = 0.01
_GOALS = {"map": 26, "over the GPU": 1.25, "over SAHI": 10}
# SAHI's default, which it uses only from a score of 0.1; and its NMS, by either measure of overlap.
_MERGERS = [("GREEDYNMM", "IOS", 0.1), ("NMS", "IOU", _WEAKEST), ("NMS", "IOS", _WEAKEST)]


def _mosaics(job):
    paths, manifest = find_images(Path(job["mosaics"])), open_package(Path(job["folder"])).manifest
    return paths, GroundTruth(read_annotations(Path(job["mosaics"], "instances.json"), paths), manifest)


def own(job, progress):
    (paths, truth), (detector, backends) = _mosaics(job), load_open(job["folder"], decodes=True)
    files = [path.read_bytes() for path in paths]
    yield {"whole": {"map": truth.mean_ap(detector(files, _WEAKEST))}}
    score = truth.mean_ap(detector(files, _WEAKEST, tile=TILE))
    times = [
        sampling.timed_ms(lambda at: detector(files[at], tile=TILE), at) for at in [*range(len(files))] * 5
    ]
    per_s, _ = rate(lambda items: detector.stream(items, tile=TILE), files, 40)
    yield {"wtk": {"map": score, "ms": median(times), "per_s": per_s}}
    full, rest = divmod(grid_of(*upright_size(paths[0]), Tiling(TILE)).count + 1, detector.max_batch)
    sizes = [detector.max_batch] * full + [rest] * bool(rest)
    yield {"gpu": {"ms": median(sum(map(backends.at(0).device_ms, sizes)) for _ in range(5))}}


def _around(detector):
    """wtk's engine as a model of SAHI's, so that only the cutting and the merging differ."""
    from sahi.models.base import DetectionModel
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):
        def perform_inference(self, image):
            self.perform_batch_inference([image])

        def perform_batch_inference(self, images):
            self._original_predictions = detector(images, self.confidence_threshold)

        def convert_original_predictions(self, shift_amount, full_shape):
            shifts, shapes = (
                np.reshape(shift_amount, (-1, 2)).tolist(),
                np.reshape(full_shape, (-1, 2)).tolist(),
            )
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(box, label, str(label), None, score, shift, shape)
                    for box, score, label in zip(
                        *(each.tolist() for each in vars(found).values()), strict=True
                    )
                ]
                for found, shift, shape in zip(self._original_predictions, shifts, shapes, strict=True)
            ]

    return Model(load_at_init=False)


def _sliced(model, path, threshold, merger="GREEDYNMM", measure="IOS", has_whole=True):
    from sahi.predict import get_sliced_prediction

    options = {
        "postprocess_type": merger,
        "postprocess_match_metric": measure,
        "perform_standard_pred": has_whole,
    }
    model.confidence_threshold = threshold
    found = get_sliced_prediction(str(path), model, *TILE, batch_size=56, verbose=0, **options)
    rows = [
        (*each.bbox.to_xyxy(), each.score.value, each.category.id) for each in found.object_prediction_list
    ]
    table = np.array(sorted(rows, key=lambda row: -row[4]), np.float32).reshape(-1, 6)
    return toolkit.Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32))


def _speed(model, paths):
    _sliced(model, paths[0], 0.5)
    started = time.perf_counter()
    for path in paths:
        _sliced(model, path, 0.5)
    seconds = (time.perf_counter() - started) / len(paths)
    return {"ms": 1000 * seconds, "per_s": 1 / seconds}


def sahi_with_the_engine(job, progress):
    """Its mAP is the best of its ways to merge, with and without the whole picture."""
    (paths, truth), scores = _mosaics(job), {}
    model = _around(toolkit.load(job["folder"], "trt", precision="fp16", decode="cpu"))
    for merger, measure, threshold in _MERGERS:
        for has_whole in True, False:
            progress(name := f"{merger} by {measure}" + ", with the whole picture" * has_whole)
            scores[name] = truth.mean_ap(
                [_sliced(model, each, threshold, merger, measure, has_whole) for each in paths]
            )
    yield {"engine": {"map": max(scores.values()), **_speed(model, paths)}, "sahi_maps": scores}


def sahi_with_transformers(job, progress):
    """Its own wrapper, in FP16, with the faster processor and all of a picture's tiles in one batch."""
    import torch
    from sahi import AutoDetectionModel
    from transformers import AutoImageProcessor

    model = AutoDetectionModel.from_pretrained(
        "huggingface", name := "facebook/detr-resnet-50", device="cuda"
    )
    model.set_model(model.model, AutoImageProcessor.from_pretrained(name, backend="torchvision"))
    with torch.autocast("cuda", torch.float16):
        yield {"transformers": _speed(model, find_images(Path(job["mosaics"])))}


_ROWS = {
    "whole": "the whole picture",
    "wtk": "**wtk**",
    "gpu": "the GPU's own time",
    "engine": "SAHI around wtk's engine",
    "transformers": "SAHI with transformers",
}


def rows(results):
    for model, found in results.items():
        for key, name in _ROWS.items():
            if each := found.get(key):
                score = f"{each['map']:.1f}" if "map" in each else "-"
                yield [f"{model}, {name}", score, number(each.get("ms")), number(each.get("per_s"))]


def targets(results):
    """Each as its name, what was measured, the target, and whether it is met."""
    for model, found in results.items():
        for failure in found["failures"]:
            yield f"{model} in tiles", failure, "runs", False
        if not {"gpu", "engine"} <= found.keys():
            continue
        ours, theirs, least = found["wtk"], found["engine"], _GOALS["map"] * (model == "DETR")
        measured, goal = (
            f"{ours['map']:.1f} and {theirs['map']:.1f}",
            "higher" + f", and {least}" * bool(least),
        )
        yield f"{model} in tiles: mAP, and SAHI's", measured, goal, ours["map"] > max(theirs["map"], least)
        if model == "DETR":
            ratio, most = ours["ms"] / found["gpu"]["ms"], _GOALS["over the GPU"]
            yield (
                f"{model} in tiles: a picture over the GPU's own time",
                f"{ratio:.2f}",
                str(most),
                ratio <= most,
            )
        ratio, least = ours["per_s"] / found.get("transformers", theirs)["per_s"], _GOALS["over SAHI"]
        yield f"{model} in tiles: pictures a second over SAHI's", f"{ratio:.1f}x", f"{least}x", ratio >= least
