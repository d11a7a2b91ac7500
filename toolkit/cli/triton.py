import json as jsonlib
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from toolkit.cli.common import console, options, running
from toolkit.deployment import units
from toolkit.package.batches import parse_batches
from toolkit.package.literals import BACKENDS, DEVICES, PRECISIONS


def command(
    folder: running.Folder,
    output: Annotated[Path, Option("--output", "-o", metavar="REPO", help="The model repository.")],
    backend: Annotated[str | None, Option(metavar="trt|ort", help="Default: the recommended one.")] = None,
    precision: Annotated[
        str | None, Option(metavar="|".join(PRECISIONS), help="Default: the recommended one.")
    ] = None,
    batch: Annotated[
        str | None,
        Option(metavar="1-8", help="Serve sizes up to the largest. Default: all inside the budget."),
    ] = None,
    p99: Annotated[
        str | None, Option("--p99", metavar="10ms", help="The budget. Default: the report's.")
    ] = None,
    device: Annotated[
        str, Option(metavar="|".join(DEVICES), help="auto is the report's, else cuda.")
    ] = "auto",
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: the package folder's.")
    ] = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Write a Triton Inference Server model repository for the recommended configuration."""
    with console.explaining(verbose):
        from toolkit.package.folder import open_package
        from toolkit.triton.repository import model_name, write_model
        from toolkit.triton.serving import Overrides, plan_serving

        where = options.choice("--device", device, DEVICES)
        flags = Overrides(
            backend=options.optional("--backend", backend, [name for name in BACKENDS if name != "torch"]),
            precision=options.optional("--precision", precision, PRECISIONS),
            device=None if where == "auto" else where,
            max_batch=None if batch is None else parse_batches(batch)[-1],
            p99_ms=None if p99 is None else round(1000 * units.parse_seconds("--p99", p99), 9),
        )
        package = open_package(folder)
        serving = plan_serving(package, flags)
        written = write_model(package, serving, output, model_name(name, package))
        batching, engine = serving.batching, serving.engine
        if json:
            row = {key: getattr(serving, key) for key in ("backend", "precision", "device")}
            print(jsonlib.dumps({"model": str(written), **row, **asdict(batching)}))
            return
        if engine:
            gpu = engine.gpu.name if engine.gpu else "the same GPU"
            needs = f"The server needs TensorRT {engine.version} and {gpu}."
        else:
            needs = "Triton runs ONNX Runtime without CUDA graphs, so expect the warm latency of plain mode."
        lines = [
            f"Wrote {written}: {serving.backend} {serving.precision} on {serving.device}",
            f"  Batches of up to {batching.max_batch}, each size warmed{' and captured' if engine else ''}."
            + (f" Batch {batching.preferred} has the best throughput." if batching.preferred else ""),
            f"  {batching.reason}",
            *[f"  {needs}"] * (serving.device == "cuda"),
            "  Clients must fit images to the input size and scale boxes back; the parameter wtk says how.",
            f"Serve it: tritonserver --model-repository={shlex.quote(str(output.resolve()))}",
        ]
        console.show("\n".join(lines))
