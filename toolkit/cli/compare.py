from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from toolkit.cli.common import camera_flags, candidates, console, deployment, options, tile_flags
from toolkit.cli.common.compare_ending import finish, follow
from toolkit.cli.common.reproduce import reproduce, restate
from toolkit.cli.export import drop_old_page, summary
from toolkit.errors import BadInput, Unavailable
from toolkit.package.batches import DEFAULT_BATCHES
from toolkit.package.literals import BACKENDS, MODES, PRECISIONS, BackendName, Device
from toolkit.package.sizes import format_sizes
from toolkit.system.memory import huge_pages
from toolkit.system.progress import Progress

if TYPE_CHECKING:
    from toolkit.compare.rows import Request
    from toolkit.package.folder import Package
    from toolkit.package.manifest import Recipe


def command(
    context: typer.Context,
    targets: Annotated[
        list[str],
        Argument(
            metavar="DIR|MODEL...", help="A package, or a model to export first. Of several, one is chosen."
        ),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="For a model, its package (default: build/NAME); else the report's folder.",
        ),
    ] = None,
    batch: options.Batch = None,
    backends: options.Backends = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help=f"Any of {','.join(PRECISIONS)}. Default: those of the package, else fp32,fp16.",
        ),
    ] = None,
    device: options.Device = "auto",
    images: options.Images = None,
    annotations: Annotated[
        Path | None,
        Option(metavar="PATH", help="COCO JSON, a folder of YOLO or VOC labels, or a data.yaml, to get mAP."),
    ] = None,
    profile: deployment.ProfileName = None,
    traffic: deployment.TrafficFile = None,
    max_profiles: deployment.MaxProfiles = None,
    p99: deployment.P99 = None,
    cold_start: deployment.ColdStart = None,
    max_memory: deployment.MaxMemory = None,
    min_matched: deployment.MinMatched = None,
    max_map_drop: deployment.MaxMapDrop = None,
    pictures: Annotated[
        int, Option(metavar="N", help="Put this many of your images into the report: the worst matched.")
    ] = 0,
    threshold: Annotated[float, Option(metavar="SCORE", help="Boxes from this score up are matched.")] = 0.5,
    quick: Annotated[
        bool, Option("--quick", help="Take fewer samples, and no start with empty caches.")
    ] = False,
    timeout: options.Timeout = 600,
    size: options.Size = None,
    weights: options.Weights = None,
    head: options.HeadName = None,
    resize: options.Resize = None,
    iou: options.Iou = None,
    agnostic: options.Agnostic = False,
    nms: options.NmsInside = False,
    bgr: options.Bgr = None,
    pixel_range: options.PixelRange = None,
    mean: options.Mean = None,
    std: options.Std = None,
    trust_pickle: options.TrustPickle = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
    modes: Annotated[
        str | None,
        Option(metavar="LIST", help="plain (as tutorials do), tuned (toolkit.load) or both, the default."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Measure on each GPU type of a Ray cluster; local starts one."),
    ] = None,
    price: options.Prices = None,
    model_output: options.ModelOutput = None,
    box_format: options.BoxFormatName = None,
    boxes_of: options.BoxesOfName = None,
    names: options.Names = None,
    rate: deployment.Rate = None,
    sent: deployment.Input = None,
    thorough: Annotated[
        bool, Option("--thorough", help="Do one thing at a time, and cut no configuration short.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Keep what an interrupted run with the same settings has measured.")
    ] = False,
    engine: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Also measure this TensorRT engine of the model. It may be repeated."),
    ] = None,
    sweep: Annotated[
        str | None,
        Option(metavar="320,480,640", help="Try each model at each of these input sizes, and choose."),
    ] = None,
    min_map: deployment.MinMap = None,
    cameras: camera_flags.Cameras = None,
    clip: camera_flags.ClipFile = None,
    fps: camera_flags.Fps = None,
    tile: tile_flags.Tiles = None,
    overlap: tile_flags.Overlap = None,
) -> None:
    """Measure each backend, and say what to deploy.

    It exports the model and builds engines where needed. Then it runs PyTorch, ONNX Runtime and TensorRT on
    the same images, cold and warm, and writes a report.
    """
    with console.explaining(verbose):
        from toolkit.accuracy.annotations import annotated_images, read_annotations
        from toolkit.accuracy.matching import MAX_MAP_DROP
        from toolkit.compare.contest import run_contest
        from toolkit.compare.given.inspection import inspect_engines
        from toolkit.compare.protocol import DEFAULT, QUICK, THOROUGH
        from toolkit.compare.rows import Request, likely_winner
        from toolkit.compare.run import compare
        from toolkit.images.finding import find_images
        from toolkit.measure.timeline import Timeline
        from toolkit.package.folder import REPORT, existing_package
        from toolkit.records.reader import refuse_foreign_report
        from toolkit.records.schema import Tiles
        from toolkit.sources.spec import short_name

        timeline = Timeline()
        if quick and thorough:
            raise BadInput("--quick and --thorough contradict each other. Drop one.")
        if resume and ray is not None:
            raise BadInput(
                "--resume is for one machine, and a cluster's nodes keep nothing. Drop it, or --ray."
            )
        if engine and ray is not None:
            raise BadInput(
                "An engine is for one kind of GPU. Drop --ray, and compare on a machine with that."
            )
        wanted = deployment.resolve(
            profile,
            batch=batch,
            traffic=traffic,
            max_profiles=max_profiles,
            size=size,
            precision=precision,
            p99=p99,
            cold_start=cold_start,
            max_memory=max_memory,
            min_matched=min_matched,
            max_map_drop=max_map_drop,
            min_map=min_map,
            rate=rate,
            input=sent,
        )
        asked = options.choices("--backends", backends, BACKENDS)
        ways = options.choices("--modes", modes, MODES)
        if wanted.arrivals and not (wanted.arrivals.rate or wanted.budgets.p99_ms):
            raise BadInput("--rate max finds the highest rate inside --p99. Add that, as in --p99 10ms.")
        if cameras is not None and (wanted.arrivals or ray is not None):
            raise BadInput(
                f"--cameras cannot be measured with {'a rate' if ray is None else '--ray'}. Drop one."
            )
        arrivals = camera_flags.arrivals(cameras, clip, fps) or wanted.arrivals
        if arrivals and ways == ("plain",):
            raise BadInput(
                "--rate and --cameras measure toolkit.load, which is the tuned mode. Add that to --modes."
            )
        options.fraction("--threshold", threshold)
        options.patience(timeout)
        if not 0 <= pictures <= 50:
            raise BadInput(f"--pictures {pictures} is out of range. Use a number from 0 to 50.")
        if wanted.max_map_drop is not None and not annotations:
            console.log.warning("The budget for mAP cannot be checked without --annotations.")
        if wanted.budgets.min_map and not annotations:
            raise BadInput("--min-map needs a mAP to hold against it. Add --annotations.")
        targets, sizes = list(dict.fromkeys(targets)), () if sweep is None else candidates.parse_sweep(sweep)
        candidates.refuse_slips(targets)
        is_several, tiles = len(targets) > 1 or bool(sizes), tile_flags.parse(tile, overlap)
        is_contest = is_several or tiles.is_choice
        if tiles.is_choice and is_several:
            raise BadInput(f"--tile {tile} is for one model at one input size. Name one, or one tile size.")
        if tiles.is_choice and not annotations:
            raise BadInput(f"--tile {tile} chooses by mAP. Add --annotations, or give one tile size.")
        if tile is not None and wanted.traffic:
            raise BadInput("Traffic sets the batch sizes, and so would --tile. Drop one.")
        if sizes and size:
            raise BadInput("--sweep and --size both set the input size. Drop one.")
        for_one = {
            "--price": price,
            "--engine": engine,
            "--ray": ray,
            "--weights": weights if len(targets) > 1 else None,
        }
        if is_contest and (flag := next((name for name, value in for_one.items() if value), None)):
            raise BadInput(f"{flag} is for one model at a time. Drop it, or name only one candidate.")
        found = annotated_images(annotations) if annotations and not images else find_images(images)
        # Read now, so that a mistake in them does not wait for the export.
        truth = read_annotations(annotations, found) if annotations else None
        if ray is not None and ":" in device:
            raise BadInput(f"--device {device} names a GPU of this machine, and Ray assigns them. Use cuda.")
        device, prices = options.device(device), options.prices(price)
        # A cluster's nodes settle their own device.
        where = _local_device(device, asked, quick) if ray is None else "cpu"

        builds = "trt" in (asked or BACKENDS) and "tuned" in (ways or MODES) and (ray or where == "cuda")
        if max_profiles and not builds:
            console.log.warning("--max-profiles has no effect, since no tuned TensorRT engine is measured.")
        export_options = (
            size,
            weights,
            head,
            resize,
            iou,
            mean,
            std,
            trust_pickle,
            model_output or None,
            box_format,
            agnostic,
            nms,
            bgr,
            pixel_range,
            boxes_of,
            names,
        )
        is_exporting = bgr is not None or any(
            each is not None and each is not False for each in export_options
        )
        if is_exporting and all(existing_package(Path(each)) for each in targets):
            raise BadInput(f"{targets[0]} is exported already. Drop the export options, or name the model.")
        if wanted.auto_size and not all(existing_package(Path(each)) for each in targets):
            options.require_images(images or annotations)

        def recipe_of(model: str) -> "Recipe":
            return options.make_recipe(model, *export_options).at_sizes(wanted.sizes)

        request = Request(
            batches=wanted.batches or DEFAULT_BATCHES,
            device=where,
            backends=asked,
            modes=ways,
            precisions=wanted.precisions,
            images=found,
            annotations=truth,
            threshold=threshold,
            max_map_drop=MAX_MAP_DROP if wanted.max_map_drop is None else wanted.max_map_drop,
            protocol=QUICK if quick else THOROUGH if thorough else DEFAULT,
            resume=resume,
            patience_s=timeout,
            budgets=wanted.budgets,
            min_matched=wanted.min_matched or 0,
            traffic=wanted.traffic,
            demand=wanted.demand,
            pictures=pictures,
            arrivals=arrivals,
            clip=clip and clip.resolve(),
            dollars_per_hour=_local_price(prices, where) if ray is None else None,
            tiles=Tiles(size=tiles.sizes[0], overlap=tiles.overlap) if len(tiles.sizes) == 1 else None,
        )
        if is_contest:
            folder = output or candidates.FOLDER
            if tiles.is_choice:  # whose sizes depend on the package's
                candidates.refuse_folder(folder)
                if (shared := existing_package(Path(targets[0]))) is None:
                    recipe, own = recipe_of(targets[0]), folder / short_name(targets[0])
                    with console.progress_bar() as progress:
                        shared = _export(recipe, own, request, wanted.auto_size, progress)
                entries = candidates.tile_entries(shared, tiles.sizes, tiles.overlap, found, folder)
                request = replace(request, batches=_batches(shared, wanted.batches))
            else:
                entries = candidates.list_entries(
                    targets, sizes, recipe_of, wanted.auto_size and not sizes, folder
                )
            request = replace(request, command=restate(context))
            with (
                console.progress_bar() as progress,
                closing(run_contest(entries, request, folder, progress, timeline)) as results,
            ):
                contest = candidates.follow(results)
            raise typer.Exit(candidates.finish(contest, entries, folder, json))

        (target,) = targets
        with console.progress_bar() as progress:
            request = replace(request, engines=inspect_engines(engine or (), where, progress, timeout))
            if package := existing_package(Path(target)):
                wanted.refuse_other_sizes(package.manifest.sizes, package.folder)
                path = (output or package.folder) / REPORT
            else:
                path = (output or Path("build", short_name(target))) / REPORT
                refuse_foreign_report(path)
                with timeline.step("export", "export"):
                    package = _export(recipe_of(target), path.parent, request, wanted.auto_size, progress)
            if package.manifest.is_private:
                console.log.warning(
                    "%s may hold some of your images and paths. Export it again before you pass it on.",
                    package.folder,
                )
            batches = _batches(package, wanted.batches)
            request = replace(request, batches=batches, command=reproduce(context, package, batches))
            if (clip or tile) and not thorough:  # each configuration takes a minute or more
                request = likely_winner(package, request)
            if ray is None:
                saving = compare(package, request, path, progress, timeline)
            else:
                from toolkit.compare.ray.run import compare_on_cluster

                saving = compare_on_cluster(package, request, ray, device, prices, path, progress)
            with closing(saving):  # which clears its scratch folder
                report = follow(saving, path)
        raise typer.Exit(finish(report, request, path, json))


def _batches(package: "Package", asked: tuple[int, ...] | None) -> tuple[int, ...]:
    engines = (each for variant in package.manifest.variants for each in variant.engines)
    built = next((each.batches for each in engines if each.mode == "tuned"), DEFAULT_BATCHES)
    return deployment.possible(asked or built, package, bool(asked))


def _export(
    recipe: "Recipe", folder: Path, request: "Request", auto_size: bool, progress: Progress
) -> "Package":
    if not recipe.sizes and (given := next((each for each in request.engines if each.fixed_size), None)):
        recipe = recipe.at_sizes(list(filter(None, [given.fixed_size])))
        console.log.info("Using the input size of %s, %s.", given.name, format_sizes(recipe.sizes))
    with huge_pages():
        progress("importing PyTorch")
        from toolkit.export.run import export

        package = export(recipe, folder, request.precisions, request.images, progress, True, auto_size)
    drop_old_page(package)
    console.log.info("%s", summary(package))
    return package


def _local_device(device: str, asked: tuple[BackendName, ...], is_quick: bool) -> Device:
    from toolkit.runtime.choice import lacks, resolve_device

    where = resolve_device(device)
    if asked and all(missing := [lacks(name, where) for name in asked]):
        raise Unavailable(f"{' '.join(map(str, missing))} Choose other --backends, or another machine.")
    if where == "cpu" and device == "auto":
        advice = "" if is_quick else " A small --batch and --quick save time."
        console.log.warning("There is no GPU, so this compares on the CPU.%s", advice)
    return where


def _local_price(prices: dict[str, float], where: Device) -> float | None:
    from toolkit.analysis.cost import match_prices
    from toolkit.runtime.gpu.cuda import probe

    gpu = probe()[0] if where == "cuda" else None
    return next(iter(match_prices(prices, [gpu.name if gpu else "CPU"]).values()), None)
