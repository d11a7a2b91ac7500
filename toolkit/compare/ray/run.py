"""Every GPU type's comparison side by side, merged and saved after each row."""

import logging
import queue
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.analysis import cost, fleet
from toolkit.compare.ray import cluster
from toolkit.compare.ray.actor import IMAGES, PACKAGE
from toolkit.compare.rows import Request
from toolkit.errors import Unavailable, WtkError
from toolkit.images.finding import find_images
from toolkit.package.folder import MANIFEST, Package
from toolkit.package.origins import located
from toolkit.records.reader import earlier_report, refuse_foreign_report, save
from toolkit.records.schema import Machine, Report
from toolkit.runtime.choice import refuse_unbatched
from toolkit.system.progress import Progress

if TYPE_CHECKING:
    from toolkit.compare.ray.gpu_type_run import GpuTypeRun

log = logging.getLogger(__name__)

Events = queue.SimpleQueue[tuple["GpuTypeRun", bool, Exception | None]]  # whether it is done, and why


def compare_on_cluster(
    package: Package,
    request: Request,
    address: str,
    device: str,
    prices: Mapping[str, float],
    path: Path,
    progress: Progress,
) -> Generator[Report, None, None]:
    """As `compare` does. `device` may be auto, which the cluster's nodes settle."""
    refuse_foreign_report(path)
    refuse_unbatched(package)
    files = _files(package, request)
    progress("reaching the cluster")
    with cluster.connected(address) as variables:
        from toolkit.compare.ray.gpu_type_run import GpuTypeRun, Shipment

        on_gpu = device != "cpu" and bool(cluster.usable_nodes(True))
        kinds = sorted({node.kind for node in cluster.usable_nodes(on_gpu)})
        if not kinds or (device == "cuda" and not on_gpu):
            raise Unavailable(
                "The cluster has no live node with a GPU and a CPU. Start one of each type to try."
            )
        if device == "auto" and not on_gpu:
            log.warning("The cluster has no GPU, so this compares on its CPUs.")
        prices = cost.match_prices(prices, kinds)
        log.info("Measuring on %s.", ", ".join(kinds))
        shipment = Shipment(replace(request, device="cuda" if on_gpu else "cpu"), files, variables)
        runs = [GpuTypeRun(kind, shipment) for kind in kinds]
        with _on_threads(runs) as events:
            yield from _collect(runs, events, prices, path, _earlier_verdicts(path, package), progress)


def _files(package: Package, request: Request) -> dict[str, Path | bytes]:
    """The package without its engines, which fit one GPU model, and the images."""
    for precision in request.precisions:
        package.require(precision)
    # A node may share this machine's files, and then it can run the model itself.
    manifest = package.manifest.without_engines().model_copy(update={"recipe": located(package.manifest)})
    return {
        f"{PACKAGE}/{MANIFEST}": manifest.model_dump_json().encode(),
        **{f"{PACKAGE}/{each.file}": package.exported(each) for each in manifest.artifacts()},
        **{
            f"{IMAGES}/{place:09}/{image.name}": image
            for place, image in enumerate(find_images(request.images))
        },
    }


def _earlier_verdicts(path: Path, package: Package) -> list[Machine]:
    """Kept in an unfinished report, since half a comparison must not change what `toolkit.load` runs."""
    report = earlier_report(path, package)
    parts: Sequence[Machine | Report] = (report.machines or [report]) if report else []
    return [
        Machine(name="earlier", complete=False, environment=each.environment, verdict=each.verdict)
        for each in parts
        if each.verdict.ranking
    ]


@contextmanager
def _on_threads(runs: "list[GpuTypeRun]") -> Iterator[Events]:
    """A thread for each run. Leaving stops them, and they clear their nodes."""
    events: Events = queue.SimpleQueue()

    def drive(run: "GpuTypeRun") -> None:
        try:
            for _ in run.run():
                events.put((run, False, None))
            events.put((run, True, None))
        except Exception as error:
            events.put((run, True, error))

    threads = [threading.Thread(target=drive, args=(run,), daemon=True) for run in runs]
    for thread in threads:
        thread.start()
    try:
        yield events
    finally:
        for run in runs:
            run.stopping.set()
        for thread in threads:
            thread.join(15)


def _collect(
    runs: "list[GpuTypeRun]",
    events: Events,
    prices: Mapping[str, float],
    path: Path,
    earlier: list[Machine],
    progress: Progress,
) -> Iterator[Report]:
    running, errors = list(runs), {}
    while running:
        try:
            run, is_done, error = events.get(timeout=0.5)
        except queue.Empty:
            progress("; ".join(f"{run.kind}: {run.doing}" for run in running))
            continue
        if error and not isinstance(error, WtkError):
            raise error
        if error:
            errors[run.kind] = error
        if is_done:
            running.remove(run)
        if reports := [
            cost.priced(each.report, prices.get(each.kind), each.kind) for each in runs if each.report
        ]:
            report = fleet.merge(reports, {kind: str(why) for kind, why in errors.items()}, not running)
            if running:
                report = report.model_copy(update={"machines": (*earlier, *report.machines)})
            save(path, report)
            yield report
    if len(errors) == len(runs):
        kind = Unavailable if all(isinstance(why, Unavailable) for why in errors.values()) else WtkError
        raise kind(" ".join(f"Nothing was measured on {name}: {why}" for name, why in errors.items()))
