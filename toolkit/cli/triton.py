import json as jsonlib
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from toolkit.cli.common import console, options, running, tile_flags
from toolkit.deployment import units
from toolkit.package.batches import format_batches, parse_batches
from toolkit.package.devices import split_device
from toolkit.package.literals import BACKENDS, DEVICES, PRECISIONS
from toolkit.package.sizes import format_sizes

if TYPE_CHECKING:
    from toolkit.package.manifest import Manifest
    from toolkit.triton.serving import Serving


def command(
    folder: running.Folder,
    output: Annotated[Path, Option("--output", "-o", metavar="REPO", help="The model repository.")],
    backend: Annotated[
        str,
        Option(
            metavar="wtk|trt|ort",
            help="wtk takes image files and gives final boxes; the others are Triton's.",
        ),
    ] = "wtk",
    precision: Annotated[
        str | None, Option(metavar="|".join(PRECISIONS), help="Default: the recommended one.")
    ] = None,
    batch: Annotated[
        str | None,
        Option(metavar="SIZES", help="Serve batch sizes up to the largest. Default: all inside the budget."),
    ] = None,
    p99: Annotated[
        str | None, Option("--p99", metavar="TIME", help="As in 10ms. Default: the report's.")
    ] = None,
    device: Annotated[
        str,
        Option(metavar="auto|cuda|cuda:N|cpu", help="auto is the report's, else cuda, which is every GPU."),
    ] = "auto",
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: the package folder's.")
    ] = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
    graphs: Annotated[
        bool,
        Option(help="CUDA graphs in a trt model. With them, Triton 25.10 is reported to give stale results."),
    ] = False,
    instances: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=64,
            help="Copies on each GPU, each with its own memory. Default: up to 3 for wtk, else 1.",
        ),
    ] = None,
    tile: tile_flags.Tile = None,
    overlap: tile_flags.Overlap = None,
) -> None:
    """Write a model repository for Triton Inference Server."""
    with console.explaining(verbose):
        from toolkit.package.folder import open_package
        from toolkit.triton.repository import model_name, write_models
        from toolkit.triton.serving import Overrides, plan_serving

        kind, gpu = split_device("--device", device.strip().lower())
        where = options.choice("--device", kind, DEVICES)
        asked = options.choice("--backend", backend, ("wtk", "trt", "ort"))
        flags = Overrides(
            backend=next((name for name in BACKENDS if name == asked), None),
            in_python=asked == "wtk",
            graphs=graphs,
            instances=instances,
            gpu=gpu,
            tiling=tile_flags.tiling(tile, overlap),
            precision=options.optional("--precision", precision, PRECISIONS),
            device=None if where == "auto" else where,
            max_batch=None if batch is None else parse_batches(batch)[-1],
            p99_ms=None if p99 is None else round(1000 * units.parse_seconds("--p99", p99), 9),
        )
        package = open_package(folder)
        plans = plan_serving(package, flags)
        if graphs and asked != "trt":
            console.log.warning("--graphs has no effect, since this is not Triton's TensorRT backend.")
        written = dict(
            zip(write_models(package, plans, output, model_name(name, package)), plans, strict=True)
        )
        if json:
            first, *further = (_as_json(*pair) for pair in written.items())
            print(jsonlib.dumps(first | ({"further_sizes": further} if further else {})))
            return
        lines = [line for pair in written.items() for line in _summary(*pair)]
        lines += (f"  {line}" for line in _needs(plans[0], package.manifest))
        lines.append(f"Serve it: tritonserver --model-repository={shlex.quote(str(output.resolve()))}")
        console.show("\n".join(lines))


def _needs(serving: "Serving", manifest: "Manifest") -> Iterator[str]:
    if engine := serving.engine:
        gpu = engine.gpu.name if engine.gpu else "the same GPU"
        yield f"The server needs {engine.library} {engine.version} and {gpu}."
    if serving.in_python:
        yield "Install wtk into the server's Python. Clients send an image file, and get its boxes."
        return
    if not engine and serving.device == "cuda":
        yield "Triton runs ONNX Runtime without CUDA graphs, so expect the warm latency of plain mode."
    yield "Clients must fit images to the input size and scale boxes back; --backend wtk does that for them."
    if manifest.gives_candidates:
        yield "They get candidates, and must run NMS on them. Export with --nms to serve final boxes."
    if len(manifest.variants) > 1:
        yield "They also choose the model whose input size is nearest in shape."


def _as_json(model: Path, serving: "Serving") -> dict[str, object]:
    row = {key: getattr(serving, key) for key in ("backend", "precision", "device")}
    return {"model": str(model), **row, **asdict(serving.batching), "instances": serving.instances}


def _summary(model: Path, serving: "Serving") -> list[str]:
    batching, what = serving.batching, "toolkit.load with " * serving.in_python
    captured = f" CUDA graphs at batch {format_batches(serving.graphs)}." if serving.graphs else ""
    copies = f"  {serving.instances} instances, each with its own memory. --instances sets their number."
    return [
        f"Wrote {model}: {what}{serving.backend} {serving.precision} on {serving.device}",
        f"  Batches of up to {batching.max_batch}, each size warmed.{captured}"
        + (f" Batch {batching.preferred} has the best throughput." if batching.preferred else ""),
        f"  {batching.reason}",
        *(
            [f"  A larger picture runs in tiles of {format_sizes([serving.tiling.size])}."]
            if serving.tiling
            else []
        ),
        *([copies] if serving.instances > 1 else []),
    ]
