"""`wtk pipeline`: choose the files, and collect what the worker times."""

from statistics import median
from typing import Any

from toolkit.errors import BadInput
from toolkit.images.finding import find_images
from toolkit.measure.environment import describe_run
from toolkit.measure.inputs import readable
from toolkit.measure.study import Plan, run_study
from toolkit.pipeline.schema import Cell, Pass, Sweep
from toolkit.pipeline.worker import SweepJob
from toolkit.system.progress import Progress

MOST_IMAGES = 500
MOST_CELLS = 256


def sweep(plan: Plan, workers: tuple[int, ...], quick: bool, progress: Progress) -> Sweep:
    if plan.package.manifest.canvas is None:
        raise BadInput(f"{plan.package.folder} takes no images, so it has none to decode. Use wtk compare.")
    if (cells := len(workers) * len(plan.batches)) > MOST_CELLS:
        raise BadInput(
            f"--workers and --batch make {cells:,} settings, and the limit is {MOST_CELLS}. "
            "List fewer, as in 1,2,4,8."
        )
    found = find_images(plan.images)
    pixels, unreadable = readable(found[:: -(-len(found) // MOST_IMAGES)], progress)
    study = Sweep(
        **describe_run(plan.package),
        row=plan.row,
        command=plan.command,
        workers=workers,
        batches=plan.batches,
        images=len(pixels),
        megapixels=median(pixels.values()) / 1e6,
        unreadable=unreadable,
    )
    job = SweepJob(**plan.job, images=tuple(pixels), workers=workers, quick=quick)
    return run_study("toolkit.pipeline.worker:sweep_row", job, plan, _Grid(study), progress)


class _Grid:
    def __init__(self, study: Sweep) -> None:
        self._study = study
        self._found: dict[str, Any] = {"decoding_alone": {}, "inference_alone": {}}
        self._passes: dict[tuple[int, int], list[Pass]] = {}

    def receive(self, item: dict[str, Any]) -> None:
        if "pass" in item:
            self._passes.setdefault((item["workers"], item["batch"]), []).append(Pass(**item["pass"]))
        elif "notes" in item:
            self._found["notes"] = tuple(item["notes"])
        else:
            [(half, (setting, rate))] = item.items()
            self._found[half][setting] = round(rate, 3)

    def result(self) -> Sweep | None:
        cells = tuple(Cell(workers=key[0], batch=key[1], passes=each) for key, each in self._passes.items())
        return self._study.model_copy(update={**self._found, "cells": cells}) if cells else None
