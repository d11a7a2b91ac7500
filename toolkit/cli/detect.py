import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from toolkit.cli.common import console, options, running
from toolkit.errors import BadInput, CheckFailed
from toolkit.package.batches import MAX_BATCH
from toolkit.package.literals import DECODERS

DEFAULT_OUTPUT = Path("detections.json")


def command(
    folder: running.Folder,
    images: Annotated[
        str | None, Argument(metavar="IMAGES", help="A folder of images, one image, a video or its URL.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help=f"The results. Default: {DEFAULT_OUTPUT}.")
    ] = None,
    pictures: Annotated[
        Path | None, Option(metavar="DIR", help="Also draw the boxes, on images or a video, here.")
    ] = None,
    annotations: Annotated[
        Path | None,
        Option(metavar="PATH", help="COCO JSON, YOLO labels or a data.yaml, whose ids the results take."),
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
    strict: Annotated[bool, Option("--strict", help="Exit 1 if an image could not be read.")] = False,
    json: Annotated[bool, Option("--json", help="Print the results instead of saving them.")] = False,
    verbose: options.Verbose = False,
) -> None:
    """Run a package over images or a video, and write COCO-style results."""
    with console.explaining(verbose):
        from toolkit.detect import clip, run
        from toolkit.detect.results import refuse_foreign_results
        from toolkit.package.folder import open_package
        from toolkit.records.formatting import counted
        from toolkit.runtime.detector import whole_number
        from toolkit.runtime.loading import open_detector
        from toolkit.system.files import replacing
        from toolkit.system.threads import MAX_WORKERS, default_workers

        options.fraction("--threshold", threshold)
        threads = default_workers() if workers is None else whole_number("--workers", workers, MAX_WORKERS)
        decoder = options.choice("--decode", decode, DECODERS)
        sizes = [] if batch is None else [whole_number("--batch", batch, MAX_BATCH)]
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
        with (
            nullcontext(sys.stdout.buffer) if json else replacing(path) as file,
            console.progress_bar() as progress,
            open_detector(package, choice, "cpu" if is_clip else decoder, progress, needed) as detector,
        ):
            for note in detector.notes:
                console.log.warning("%s", note)
            if isinstance(work, clip.Clip):
                outcome = clip.detect_clip(detector, work, file, threshold, threads, decoder, progress)
                numbering, pictures = clip.NUMBERING, work.drawn
            else:
                outcome, numbering = (
                    run.detect(detector, work, file, threshold, threads, progress),
                    work.numbering,
                )

        unit, read = "frame" if is_clip else "image", outcome.read
        lines = [
            f"{counted(outcome.boxes, 'box', 'es')} in {counted(read, unit)}, at "
            f"{read / outcome.seconds:,.1f} {unit}s/s "
            f"with {choice.backend} {choice.precision} on {choice.device}.",
            numbering.how,
            *[f"Results: {path}"] * (not json),
            *[f"Pictures: {pictures}"] * bool(pictures),
        ]
        (console.log.info if json else console.show)("\n".join(lines))
        if outcome.unread and not is_clip:
            console.log.warning("%d of %d images could not be read.", outcome.unread, read + outcome.unread)
        raise typer.Exit(CheckFailed.exit_status if outcome.undrawn or (strict and outcome.unread) else 0)
