import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from toolkit.cli.common import console, options, running, tile_flags
from toolkit.errors import BadInput, CheckFailed
from toolkit.images.admission import MAX_PIXELS
from toolkit.package.batches import MAX_BATCH
from toolkit.package.literals import DECODERS

if TYPE_CHECKING:
    from toolkit.detect.output import ResultWriter
    from toolkit.detect.run import DetectSettings, RunSummary
    from toolkit.detect.shrinking import ShrinkWatch
    from toolkit.detect.sources import WatchPlan
    from toolkit.runtime.detector import Detector

DEFAULT_OUTPUT = Path("detections.json")


def command(
    folder: running.Folder,
    given: Annotated[
        list[str] | None,
        Argument(
            metavar="[SOURCE...]",
            help="An image or a folder of them; or videos, folders of videos and cameras, also as NAME=URL.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The results, in JSON or JSON lines. Default: detections.json or .jsonl.",
        ),
    ] = None,
    pictures: Annotated[
        Path | None, Option(metavar="DIR", help="Also draw the boxes, on images or a video, here.")
    ] = None,
    annotations: Annotated[
        Path | None,
        Option(metavar="PATH", help="Annotations, whose ids the results take."),
    ] = None,
    threshold: Annotated[float, Option(metavar="SCORE", help="Keep boxes from this score up.")] = 0.5,
    workers: Annotated[
        int | None, Option(metavar="N", help="Decoding threads. Default: the cores, up to 8.")
    ] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Images a call. Default: toolkit.load's.")] = None,
    backend: running.Backend = None,
    precision: running.Precision = None,
    device: options.Device = "auto",
    decode: Annotated[str, Option(metavar="auto|gpu|cpu", help="Where JPEG and video are decoded.")] = "auto",
    strict: Annotated[
        bool, Option("--strict", help="Exit 1 if an image or a frame could not be read.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Go on where the same command was stopped.")] = False,
    max_pixels: Annotated[int, Option(metavar="N", help="Refuse an image file with more.")] = MAX_PIXELS,
    json: Annotated[bool, Option("--json", help="Print the results instead of saving them.")] = False,
    verbose: options.Verbose = False,
    fps: Annotated[
        float | None, Option(metavar="N", help="The most frames a second from each camera or video.")
    ] = None,
    tile: tile_flags.Tile = None,
    overlap: tile_flags.Overlap = None,
) -> None:
    """Run on images, videos or cameras, and write COCO results."""
    with console.explaining(verbose):
        from toolkit.detect import clip, run, sources
        from toolkit.detect.output import ResultFile, ResultWriter, refuse_foreign_results
        from toolkit.detect.shrinking import ShrinkWatch
        from toolkit.package.folder import open_package
        from toolkit.records.formatting import counted
        from toolkit.runtime.detector import whole_number
        from toolkit.runtime.loading import open_detector, pixel_limit
        from toolkit.runtime.video.opening import is_live
        from toolkit.system.threads import MAX_WORKERS, default_workers

        options.fraction("--threshold", threshold)
        threads = default_workers() if workers is None else whole_number("--workers", workers, MAX_WORKERS)
        decoder = options.choice("--decode", decode, DECODERS)
        sizes = [] if batch is None else [whole_number("--batch", batch, MAX_BATCH)]
        tiling = tile_flags.tiling(tile, overlap)
        settings = run.DetectSettings(
            threshold, threads, decoder, pixel_limit("--max-pixels", max_pixels), tiling
        )
        given = given or []
        first = given[0] if given else None
        is_watched = sources.are_watched(given) or bool(
            fps is not None and first and clip.is_recording(first)
        )
        if fps is not None and not (is_watched and 0 < fps < math.inf):
            raise BadInput(f"--fps {fps:g} needs videos or cameras, and a number above 0. Drop or change it.")
        if resume and (json or is_watched or (first and is_live(first))):
            raise BadInput(
                "--resume needs a file of results, and images or one video that can be read again. Drop it."
            )
        if json and output:
            raise BadInput("--json prints the results and -o saves them. Drop one.")
        path = Path(output or ".")
        if path.is_dir() or str(output).endswith("/"):
            path /= DEFAULT_OUTPUT.with_suffix(".jsonl") if is_watched else DEFAULT_OUTPUT
        if not json:
            refuse_foreign_results(path)
        package = open_package(folder)
        run.require_boxes(package)
        shrunk = ShrinkWatch(package.manifest, tiling)
        work: sources.WatchPlan | clip.Recording | run.Plan
        if is_watched:
            work = sources.plan_sources(given, annotations, pictures)
        elif first and clip.is_recording(first):
            work = clip.plan_clip(first, annotations, pictures)
        else:
            work = run.plan(package, Path(first) if first is not None else None, annotations, pictures)
            shrunk.look_at_files(work.images)
        choice = replace(
            running.choose_row(package, backend, precision, device, sizes), max_pixels=settings.max_pixels
        )
        # A few images never fill the larger sizes.
        count = len(work.images) if isinstance(work, run.Plan) and not tiling else choice.max_batch
        needed = range(1, min(choice.max_batch, count) + 1)
        common = {
            "package": package.manifest.onnx_sha256,
            "precision": choice.precision,
            "threshold": threshold,
            "tiles": tiling and repr(tuple(tiling)),
        }
        identity = {} if isinstance(work, sources.WatchPlan) else work.identity | common
        results = ResultWriter(is_lines=is_watched) if json else ResultFile(path, identity, resume)
        before, is_of_images = results.done.images, isinstance(work, run.Plan)
        with results.writing(), ExitStack() as opened, ExitStack() as bar:
            progress = bar.enter_context(console.progress_bar())
            detector = open_detector(package, choice, decoder if is_of_images else "cpu", progress, needed)
            opened.enter_context(detector)
            for note in detector.notes:
                console.log.warning("%s", note)
            if isinstance(work, sources.WatchPlan):
                bar.close()
                outcome, numbering = _watch(detector, work, results, settings, shrunk, fps), clip.NUMBERING
            elif isinstance(work, clip.Recording):
                outcome = clip.detect_clip(detector, work, results, settings, shrunk, progress)
                numbering, pictures = clip.NUMBERING, work.drawn
            else:
                outcome, numbering = run.detect(detector, work, results, settings, progress), work.numbering

        unit, done = "image" if is_of_images else "frame", results.done
        lines = [
            f"{counted(done.boxes, 'box', 'es')} in {counted(done.images - done.unread, unit)}, at "
            f"{(done.images - before) / outcome.seconds:,.1f} {unit}s/s "
            f"with {choice.backend} {choice.precision} on {choice.device}"
            f"{', drawing included' if pictures else ''}.",
            numbering.how,
            *[f"Results: {path}"] * (not json),
            *[f"Pictures: {pictures}"] * bool(pictures and pictures.exists()),
        ]
        (console.log.info if json else console.show)("\n".join(lines))
        if done.unread:
            console.log.warning("%d of %d images could not be read.", done.unread, done.images)
        has_failed = outcome.has_failed or (strict and (done.unread or outcome.lost))
        raise typer.Exit(CheckFailed.exit_status if has_failed else 0)


def _watch(
    detector: "Detector",
    work: "WatchPlan",
    results: "ResultWriter",
    settings: "DetectSettings",
    shrunk: "ShrinkWatch",
    fps: float | None,
) -> "RunSummary":
    from toolkit.cli.common import source_table
    from toolkit.detect.watching import detect_watched

    watch = detector.watch(work.by_name, fps=fps, decode=settings.decode, **settings.options)
    with source_table.showing(watch):
        return detect_watched(watch, detector.labels, work, results, shrunk)
