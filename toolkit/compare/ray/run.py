"""Every GPU type's comparison side by side, merged and saved after each row."""

import logging
import queue
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.analysis import cost, fleet
from toolkit.compare.ray import cluster
from toolkit.compare.ray.actor import IMAGES, PACKAGE
from toolkit.compare.rows import Request
from toolkit.compare.run import refuse_foreign_report
from toolkit.errors import Unavailable, WtkError
from toolkit.images.finding import SAMPLES, find_images
from toolkit.package.folder import MANIFEST, Package
from toolkit.package.formats import read_own_json
from toolkit.records.schema import FORMAT, Machine, Report
from toolkit.runtime.choice import refuse_unbatched
from toolkit.system.files import write_atomic
from toolkit.system.progress import Progress

if TYPE_CHECKING:
    from toolkit.compare.ray.gpu_type_run import Lane

log = logging.getLogger(__name__)

Events = queue.SimpleQueue[tuple["Lane", bool, Exception | None]]  # whether it is done, and why


def survey(
    package: Package,
    request: Request,
    address: str,
    device: str,
    prices: Mapping[str, float],
    path: Path,
    progress: Progress,
) -> Iterator[Report]:
    """As `compare` does. `device` may be auto, which the cluster's nodes settle."""
    refuse_foreign_report(path)
    refuse_unbatched(package)
    files = _files(package, request)
    progress("reaching the cluster")
    with cluster.connected(address) as variables:
        from toolkit.compare.ray.gpu_type_run import Cargo, Lane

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
        cargo = Cargo(replace(request, device="cuda" if on_gpu else "cpu"), files, variables)
        lanes = [Lane(kind, cargo) for kind in kinds]
        with _driven(lanes) as events:
            yield from _collect(lanes, events, prices, path, _earlier_verdicts(path, package), progress)


def _files(package: Package, request: Request) -> dict[str, Path | bytes]:
    """The package without its engines, which fit one GPU model, and the images."""
    for precision in request.precisions:
        package.require(precision)
    manifest, folder = package.manifest.model_copy(update={"engines": ()}), request.images or SAMPLES
    return {
        f"{PACKAGE}/{MANIFEST}": manifest.model_dump_json().encode(),
        **{f"{PACKAGE}/{each.file}": package.exported(each) for each in manifest.artifacts()},
        **{f"{IMAGES}/{image.relative_to(folder).as_posix()}": image for image in find_images(folder)},
    }


def _earlier_verdicts(path: Path, package: Package) -> list[Machine]:
    """Kept in an unfinished report, since half a comparison must not change what `toolkit.load` runs."""
    report = read_own_json(path)
    if (
        not report
        or report.get("format") != FORMAT
        or report["model"]["onnx_sha256"] != package.manifest.onnx_sha256
    ):
        return []
    return [
        Machine(name="earlier", complete=False, environment=each["environment"], verdict=each["verdict"])
        for each in report.get("machines") or [report]
        if each["verdict"]["ranking"]
    ]


@contextmanager
def _driven(lanes: "list[Lane]") -> Iterator[Events]:
    """A thread for each lane. Leaving stops them, and they clear their nodes."""
    events: Events = queue.SimpleQueue()

    def drive(lane: "Lane") -> None:
        try:
            for _ in lane.run():
                events.put((lane, False, None))
            events.put((lane, True, None))
        except Exception as error:
            events.put((lane, True, error))

    threads = [threading.Thread(target=drive, args=(lane,), daemon=True) for lane in lanes]
    for thread in threads:
        thread.start()
    try:
        yield events
    finally:
        for lane in lanes:
            lane.stopping.set()
        for thread in threads:
            thread.join(15)


def _collect(
    lanes: "list[Lane]",
    events: Events,
    prices: Mapping[str, float],
    path: Path,
    earlier: list[Machine],
    progress: Progress,
) -> Iterator[Report]:
    running, errors = list(lanes), {}
    while running:
        try:
            lane, is_done, error = events.get(timeout=0.5)
        except queue.Empty:
            progress("; ".join(f"{lane.kind}: {lane.doing}" for lane in running))
            continue
        if error and not isinstance(error, WtkError):
            raise error
        if error:
            errors[lane.kind] = error
        if is_done:
            running.remove(lane)
        if reports := [
            cost.priced(each.report, prices.get(each.kind), each.kind) for each in lanes if each.report
        ]:
            report = fleet.merge(reports, {kind: str(why) for kind, why in errors.items()}, not running)
            if running:
                report = report.model_copy(update={"machines": (*earlier, *report.machines)})
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(path, report.model_dump_json().encode())
            yield report
    if len(errors) == len(lanes):
        kind = Unavailable if all(isinstance(why, Unavailable) for why in errors.values()) else WtkError
        raise kind(" ".join(f"Nothing was measured on {name}: {why}" for name, why in errors.items()))
