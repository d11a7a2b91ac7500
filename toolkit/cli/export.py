import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toolkit.cli.common import console, options
from toolkit.errors import BadInput
from toolkit.package.literals import PRECISIONS
from toolkit.system.memory import huge_pages

if TYPE_CHECKING:
    from toolkit.package.folder import Package
    from toolkit.package.manifest import Variant


def command(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hugging Face name or folder, a model file, or file.py:factory."),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The package folder to write.")],
    size: options.Size = None,
    weights: options.Weights = None,
    head: options.HeadName = None,
    precision: Annotated[
        str | None,
        Option(metavar="LIST", help="The graphs to write. Default: fp32,fp16. int8 needs --images."),
    ] = None,
    resize: options.Resize = None,
    iou: options.Iou = None,
    agnostic: options.Agnostic = False,
    nms: options.NmsInside = False,
    bgr: options.Bgr = None,
    pixel_range: options.PixelRange = None,
    mean: options.Mean = None,
    std: options.Std = None,
    images: options.Images = None,
    trust_pickle: options.TrustPickle = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
    model_output: options.ModelOutput = None,
    box_format: options.BoxFormatName = None,
    boxes_of: options.BoxesOfName = None,
    names: options.Names = None,
) -> None:
    """Write a model as ONNX, with a proven dynamic batch axis.

    The folder that it writes is a package, which every other command takes.
    """
    with console.explaining(verbose):
        from toolkit.images.finding import find_images

        precisions = options.choices("--precision", precision, PRECISIONS)
        recipe = options.make_recipe(
            model,
            size,
            weights,
            head,
            resize,
            iou,
            mean,
            std,
            trust_pickle,
            model_output,
            box_format,
            agnostic,
            nms,
            bgr,
            pixel_range,
            boxes_of,
            names,
        )
        found = find_images(images)
        if auto_size := options.is_auto(size):
            options.require_images(images)
        with console.progress_bar() as progress, huge_pages():
            progress("importing PyTorch")
            from toolkit.export.run import export

            package = export(recipe, output, precisions, found, progress, auto_size=auto_size)
        drop_old_page(package)
        if json:
            console.log.info("%s", summary(package))
            print(package.manifest.model_dump_json())
        else:
            same_images = f" --images {shlex.quote(str(images))}" if images else ""
            console.show(f"{summary(package)}\nNext: wtk compare {package.quoted}{same_images}")


def drop_old_page(package: "Package") -> None:
    """It would go on advising about graphs that are gone. `wtk report` can draw it again."""
    from toolkit.package.folder import REPORT
    from toolkit.records.reader import earlier_report

    if (package.folder / REPORT).exists() and not earlier_report(package.folder / REPORT, package):
        from toolkit.report.writing import PAGE, refuse_foreign_view

        with suppress(BadInput):
            refuse_foreign_view(page := package.folder / PAGE)
            page.unlink(missing_ok=True)


def summary(package: "Package") -> str:
    from toolkit.export.description import describe_nms, describe_reading
    from toolkit.export.preview import preview_path
    from toolkit.images.drawing import is_drawn

    manifest = package.manifest
    lines = [f"Exported to {package.folder}", f"  {describe_reading(manifest)}"]
    lines += (f"  {line}" for line in describe_nms(manifest))
    is_alone = len(manifest.variants) == 1
    for variant in manifest.variants:
        lines += _variant_lines(variant, is_alone)
    shared = {
        graph.data: None for each in manifest.variants for graph in each.graphs.values() if not is_alone
    }
    for data in filter(None, shared):
        lines.append(f"  {data.file}  {data.bytes / 1e6:,.1f} MB, the weights of every input size")
    sizes = ", ".join(map(str, manifest.proven_batches))
    proven = f"Batch axis proven at sizes {sizes}, on batches of different images."
    lines.append(f"  The batch size is fixed at {sizes}." if manifest.fixed_batch else f"  {proven}")
    if is_drawn(preview := preview_path(package.folder)):
        lines.append(f"  Look at {preview} to see that the boxes are right.")
    return "\n".join(lines)


def _variant_lines(variant: "Variant", is_alone: bool) -> Iterator[str]:
    from toolkit.export.description import describe_quantization

    for role, tensor in [("in", variant.input), *(("out", output) for output in variant.outputs)]:
        shape = ", ".join(map(str, [variant.fixed_batch or "batch", *tensor.shape]))
        yield f"  {role:<4}{tensor.name:<10} {tensor.dtype} [{shape}]"
    for graph in variant.graphs.values():
        verdict = "not verified" if graph.matched is None else f"{graph.matched:.0%} matched with the model"
        megabytes = (graph.onnx.bytes + (graph.data.bytes if graph.data and is_alone else 0)) / 1e6
        kept = f"; {len(graph.kept_fp32)} nodes kept in FP32 for their range" if graph.kept_fp32 else ""
        yield f"  {graph.onnx.file}  {megabytes:,.1f} MB, {verdict}{kept}"
        yield from (f"    {line}" for line in describe_quantization(graph.quantization))
