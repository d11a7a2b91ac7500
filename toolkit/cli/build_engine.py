import json as jsonlib
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toolkit.cli.common import console, deployment, options
from toolkit.errors import BadInput
from toolkit.package.batches import DEFAULT_BATCHES, format_batches
from toolkit.package.literals import Precision
from toolkit.package.precisions import unasked, widest_first

if TYPE_CHECKING:
    from toolkit.package.folder import Package
    from toolkit.package.manifest import Engine


def command(
    target: Annotated[Path, Argument(metavar="DIR|FILE.onnx", help="A package, or an ONNX file.")],
    batch: options.Batch = None,
    precision: Annotated[
        str | None,
        Option(metavar="LIST", help="Any of fp32,fp16,int8. Default: fp16, or an ONNX file's own."),
    ] = None,
    profile: deployment.ProfileName = None,
    traffic: deployment.TrafficFile = None,
    max_profiles: deployment.MaxProfiles = None,
    device: Annotated[
        str, Option(metavar="cuda:N", help="The GPU to build for. Default: the first.", show_default=False)
    ] = "auto",
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Build TensorRT engines for a range of batch sizes."""
    with console.explaining(verbose):
        from toolkit.engine.making import BuildOrder, Making
        from toolkit.engine.run import build_engine, estimate
        from toolkit.runtime.gpu.cuda import require_gpu

        if (kind := options.device(device)) == "cpu":
            raise BadInput("An engine is for a GPU. Drop --device, or name one as cuda:N.")
        if kind == "cuda":
            require_gpu("--device cuda")
        flags = {"batch": batch, "precision": precision, "traffic": traffic, "max_profiles": max_profiles}
        wanted = deployment.resolve(profile, **flags)
        package, precisions = _resolve(target, wanted.precisions)
        wanted.refuse_other_sizes(package.manifest.sizes, package.folder)
        orders, results = [], []
        for each, variant in product(precisions, range(len(package.manifest.variants))):
            built_for = {size for engine in package.manifest.engines(each) for size in engine.batches}
            sizes = set(wanted.batches or built_for or DEFAULT_BATCHES)
            if wanted.batches_are_traffics:
                sizes |= built_for  # a day's traffic must not narrow an engine that is already deployed
            orders.append(
                BuildOrder(
                    each,
                    deployment.possible(sorted(sizes), package, bool(wanted.batches)),
                    demand=wanted.demand,
                    variant=variant,
                )
            )
        if duration := estimate([Making(package, order) for order in orders]):
            console.log.info("%s", duration)
        for order in orders:
            with console.progress_bar() as progress:
                engine, built = build_engine(
                    package.folder,
                    order.precision,
                    order.batches,
                    progress=progress,
                    demand=order.demand,
                    variant=order.variant,
                )
            results.append({"built": built, **engine.model_dump(mode="json")})
            if not json:
                console.show(_summary(package, engine, built))
        if json:
            print(jsonlib.dumps({"package": str(package.folder), "engines": results}))


def _resolve(target: Path, asked: tuple[Precision, ...]) -> tuple["Package", tuple[Precision, ...]]:
    from toolkit.package.folder import MANIFEST, open_package
    from toolkit.package.formats import read_own_json

    if not target.is_file():
        if target.suffix == ".onnx":
            raise BadInput(f"{target} does not exist. Check the path.")
        package = open_package(target)
        for precision in asked:
            package.require(precision)
        return package, asked or (unasked(package.manifest.precisions, "cuda")[0],)
    if read_own_json(target.parent / MANIFEST):
        package = open_package(target.parent)
        for precision, graph in (pair for each in package.manifest.variants for pair in each.graphs.items()):
            if graph.onnx.file == target.name:
                return package, asked or (precision,)
    from toolkit.export.from_onnx import adopt

    package = adopt(target, target.with_suffix(".wtk"), asked)
    return package, asked or (widest_first(package.manifest.precisions)[0],)


def _summary(package: "Package", engine: "Engine", built: bool) -> str:
    from toolkit.engine.profiles import describe_plan, explain_plan

    path = package.folder / engine.plan.file
    if engine.checked:
        outcome = (
            "not verified: the model finds nothing in the check images, or a box in every cell"
            if engine.matched is None
            else f"{engine.matched:.0%} matched"
        )
        check = f"Run at batch {format_batches(engine.batches)} against the reference: {outcome}."
    elif engine.gpu:
        check = "Not checked: there is no reference for this graph."
    else:
        check = "Not run or checked, since there is no GPU here. Run this command again on the GPU host."
    return "\n".join(
        [
            f"Built {path} in {engine.build_s:.0f} s" if built else f"{path} is up to date",
            f"  {engine.plan.bytes / 1e6:,.1f} MB, {engine.precision}, {engine.library} {engine.version}, "
            f"for {engine.gpu.name if engine.gpu else 'any GPU that this library supports'}",
            f"  {describe_plan(engine.profiles)}",
            *(f"    {line}" for line in explain_plan(engine.profiles, engine.demand.traffic)),
            f"  {check}",
        ]
    )
