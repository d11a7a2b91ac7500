"""A sweep's recommendation and findings, from its passes alone."""

import math
from collections.abc import Iterator

from toolkit.pipeline.schema import Cell, Sweep, SweepSetting
from toolkit.records.formatting import counted, number, times
from toolkit.records.schema import Finding

WITHIN = 0.05
STARVED = 0.15  # waiting for this share of the time is being bound by decoding
CONTENDED = 0.7  # of what the slower half does alone


def assess(sweep: Sweep) -> Sweep:
    cells = tuple(_rated(cell, sweep) for cell in sweep.cells)
    sweep = sweep.model_copy(update={"cells": cells, "passed": not sweep.failure})
    opening = (
        f"The worker failed: {sweep.failure} " if sweep.failure else "Stopped early. " * (not sweep.complete)
    )
    if not cells:
        return sweep.model_copy(update={"summary": f"{opening}No setting was measured."})
    best = max(cells, key=lambda cell: cell.rate)
    # Fewest workers first: cores are dearer than a larger batch.
    chosen = min(
        (cell for cell in cells if cell.rate >= (1 - WITHIN) * best.rate),
        key=lambda cell: (cell.workers, cell.batch, -cell.rate),
    )
    rank = f"within {WITHIN:.0%} of the best ({number(best.rate)} with {_named(best)})"
    summary = (
        f"{opening}Use {_named(chosen)}: {number(chosen.rate)} images/s, bound by {bound_by(chosen)}. "
        f"It is the {'best setting' if chosen is best else f'smallest setting {rank}'}."
    )
    if others := [cell.rate for cell in cells if cell.decode != chosen.decode]:
        other = "CPU" if chosen.decode == "gpu" else "GPU"
        summary += f" Decoding on the {other} gives {number(max(others))} at best."
    return sweep.model_copy(
        update={
            "best": SweepSetting(workers=best.workers, batch=best.batch, decode=best.decode),
            "recommended": SweepSetting(workers=chosen.workers, batch=chosen.batch, decode=chosen.decode),
            "summary": summary,
            "findings": (*_starved(sweep, best), *_contention(sweep, best), *_unreadable(sweep)),
        }
    )


def _rated(cell: Cell, sweep: Sweep) -> Cell:
    waiting = sum(each.waited_s for each in cell.passes) / sum(each.seconds for each in cell.passes)
    # Waiting for the GIL behind busy decoders is not counted as waiting, so the halves alone decide too.
    inference = sweep.inference_alone.get(cell.batch)
    slower = (sweep.decoded_alone(cell.workers, cell.decode) or math.inf) < (inference or 0)
    # A stream that keeps up with inference alone had the next batch running while it waited.
    starves = waiting >= STARVED and cell.rate < (inference or math.inf)
    bound = "decoding" if starves or slower else "gpu" if sweep.row.device == "cuda" else "model"
    return cell.model_copy(
        update={"images_per_s": round(cell.rate, 3), "waiting": round(waiting, 3), "bound": bound}
    )


def bound_by(cell: Cell) -> str:
    return {"gpu": "the GPU", "model": "the model"}.get(cell.bound or "", "decoding")


def _named(cell: Cell) -> str:
    return f"{counted(cell.workers, 'worker')} at batch {cell.batch}" + " and the GPU's decoder" * (
        cell.decode == "gpu"
    )


def _starved(sweep: Sweep, best: Cell) -> Iterator[Finding]:
    runner = "GPU" if sweep.row.device == "cuda" else "model"
    fewest = min(
        (cell for cell in sweep.cells if (cell.batch, cell.decode) == (best.batch, best.decode)),
        key=lambda cell: cell.workers,
    )
    if fewest.bound == "decoding" and best.rate > 1.2 * fewest.rate:
        yield Finding(
            kind="starved",
            title=f"With {counted(fewest.workers, 'worker')} the {runner} starves",
            rows=(sweep.row,),
            evidence=[
                f"At batch {best.batch} it waits {fewest.waiting:.0%} of the time, and gives "
                f"{number(fewest.rate)} images/s; {best.workers} workers give {number(best.rate)}, "
                f"{times(best.rate / fewest.rate)} times as many."
            ],
            remedy="Decode on several threads, as Detector.stream and wtk detect do.",
        )
    if best.bound == "decoding":
        alone, cores = sweep.inference_alone.get(best.batch), sweep.environment.cores
        evidence = [f"With {_named(best)} it waits {best.waiting:.0%} of the time or more."]
        evidence += [
            f"On decoded images it does {number(alone)} a second, against {number(best.rate)}."
        ] * bool(alone)
        if best.workers == max(sweep.workers) < cores:
            remedy = f"Try more workers: this machine has {cores} cores."
        elif best.decode == "gpu":
            remedy = "Save the files as baseline JPEGs, the only kind that the GPU decodes."
        else:
            remedy = "Run several processes on more cores, or pass frames that are decoded already."
        yield Finding(
            kind="starved",
            title=f"Even the best setting leaves the {runner} waiting for images",
            rows=(sweep.row,),
            evidence=evidence,
            remedy=f"{remedy} Smaller files decode faster: these have {sweep.megapixels:.2g} megapixels.",
        )


def _contention(sweep: Sweep, best: Cell) -> Iterator[Finding]:
    decoding, inference = (
        sweep.decoded_alone(best.workers, best.decode),
        sweep.inference_alone.get(best.batch),
    )
    if decoding and inference and best.rate < CONTENDED * min(decoding, inference):
        crowded = sweep.row.device == "cpu" or best.workers >= sweep.environment.cores
        yield Finding(
            kind="contention",
            title="Decoding and inference slow each other down",
            rows=(sweep.row,),
            evidence=[
                f"With {_named(best)}, decoding alone does {number(decoding)} images/s and inference alone "
                f"{number(inference)}; together they do {number(best.rate)}."
            ],
            cause=f"Likely they compete for {'the cores' if crowded else 'the GIL'}.",
            remedy="Use a machine with more cores." if crowded else "Split the images between processes.",
        )


def _unreadable(sweep: Sweep) -> Iterator[Finding]:
    if sweep.unreadable:
        yield Finding(
            kind="unreadable",
            title=f"{counted(len(sweep.unreadable), 'image')} could not be read, and took no part",
            rows=(),
            evidence=sweep.unreadable[:5],
            remedy="Replace those files. Detector.stream reports each, and goes on.",
        )
