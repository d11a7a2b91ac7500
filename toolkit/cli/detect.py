from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from toolkit.cli.common import console, options, running
from toolkit.errors import BadInput, CheckFailed
from toolkit.images.admission import MAX_PIXELS
from toolkit.package.batches import MAX_BATCH
from toolkit.package.literals import DECODERS

DEFAULT_OUTPUT = Path("detections.json")


def command(
    folder: running.Folder,
    images: Annotated[
        str | None, Argument(metavar="IMAGES", help="A folder of images, one image, a video or its URL.")
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help=f"The results; JSON lines if it ends in .jsonl. Default: {DEFAULT_OUTPUT}.",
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
) -> None:
    """Run a package over images or a video, and write COCO-style results."""
    with console.explaining(verbose):
        from toolkit.detect import clip, run
        from toolkit.detect.output import Output, OutputFile, refuse_foreign_results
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
        settings = run.Settings(threshold, threads, decoder, pixel_limit("--max-pixels", max_pixels))
        if resume and (json or (images and is_live(images))):
            raise BadInput("--resume needs a file of results, and a source that can be read again. Drop it.")
        if json and output:
            raise BadInput("--json prints the results and -o saves them. Drop one.")
        path = Path(output or ".")
        if path.is_dir() or str(output).endswith("/"):
            path /= DEFAULT_OUTPUT
        if not json:
            refuse_foreign_results(path)
        package = open_package(folder)
        run.require_boxes(package)
        work: clip.Clip | run.Plan
        if images and clip.is_video(images):
            work = clip.plan_clip(images, annotations, pictures)
        else:
            work = run.plan(package, Path(images) if images is not None else None, annotations, pictures)
        choice = running.choose_row(package, backend, precision, device, sizes)
        is_clip = isinstance(work, clip.Clip)
        # A few images never fill the larger sizes.
        needed = () if isinstance(work, clip.Clip) else range(1, min(choice.max_batch, len(work.images)) + 1)
        identity = work.identity | {"package": package.manifest.onnx_sha256, "precision": choice.precision}
        results = Output() if json else OutputFile(path, identity | {"threshold": threshold}, resume)
        before, choice = results.done.images, replace(choice, max_pixels=settings.max_pixels)
        with (
            results.writing(),
            console.progress_bar() as progress,
            open_detector(package, choice, "cpu" if is_clip else decoder, progress, needed) as detector,
        ):
            for note in detector.notes:
                console.log.warning("%s", note)
            if isinstance(work, clip.Clip):
                outcome = clip.detect_clip(detector, work, results, settings, progress)
                numbering, pictures = clip.NUMBERING, work.drawn
            else:
                outcome, numbering = run.detect(detector, work, results, settings, progress), work.numbering

        unit, done = "frame" if is_clip else "image", results.done
        lines = [
            f"{counted(done.boxes, 'box', 'es')} in {counted(done.images - done.unread, unit)}, at "
            f"{(done.images - before) / outcome.seconds:,.1f} {unit}s/s "
            f"with {choice.backend} {choice.precision} on {choice.device}.",
            numbering.how,
            *[f"Results: {path}"] * (not json),
            *[f"Pictures: {pictures}"] * bool(pictures and pictures.exists()),
        ]
        (console.log.info if json else console.show)("\n".join(lines))
        if done.unread:
            console.log.warning("%d of %d images could not be read.", done.unread, done.images)
        has_failed = outcome.is_undrawn or (strict and (done.unread or outcome.lost))
        raise typer.Exit(CheckFailed.exit_status if has_failed else 0)
