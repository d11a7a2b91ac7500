"""A picture's job becomes a job for each tile, and one for the whole picture. Their sink merges."""

import threading
from collections.abc import Callable

from toolkit.images.fitting import Placement
from toolkit.images.tiling import Grid, Rectangle
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections, give_names
from toolkit.runtime.job import Job, Outcome, Sink
from toolkit.runtime.tasks import task_of
from toolkit.runtime.tiles.merging import WEAK, merge

Route = Callable[[int, int], tuple[Placement, int]]  # from a height and a width, with the input size's index


def split(job: Job, grid: Grid, route: Route, manifest: Manifest) -> None:
    """Its image is pixels. It is prepared by this, as the pass on the whole picture."""
    assert job.sink
    selection, (*tiles, whole) = job.options.selection, grid.rectangles
    sink = _Merger(job.sink, grid, manifest, selection.threshold)
    options = job.options._replace(selection=selection._replace(threshold=min(selection.threshold, WEAK)))
    placement, variant = route(*grid.tile)
    job.tiles = [
        Job(job.image, options, sink, region=each, variant=variant, placement=placement) for each in tiles
    ]
    job.sink, job.options, job.region = sink, options, whole
    job.placement, job.variant = route(grid.height, grid.width)


class _Merger:
    """Thread-safe. To the picture's own sink, all its jobs look like one."""

    def __init__(self, sink: Sink, grid: Grid, manifest: Manifest, threshold: float) -> None:
        self._sink, self._grid, self._manifest, self._threshold = sink, grid, manifest, threshold
        self._lock = threading.Lock()
        self._is_wanted: bool | None = None
        self._settled: dict[Rectangle | None, tuple[Job, Outcome]] = {}

    @property
    def is_abandoned(self) -> bool:
        return self._sink.is_abandoned

    def begin(self) -> bool:
        with self._lock:
            if self._is_wanted is None:
                self._is_wanted = self._sink.begin()
        return self._is_wanted and not self.is_abandoned

    def settle(self, job: Job, outcome: Outcome) -> None:
        with self._lock:
            self._settled[job.region] = job, outcome
            if len(self._settled) <= self._grid.count:
                return
        jobs, outcomes = zip(*(self._settled.pop(each) for each in self._grid.rectangles), strict=True)
        failure = next((each for each in outcomes if isinstance(each, Exception)), None)
        self._sink.settle(jobs[-1], failure or self._merged(outcomes))

    def _merged(self, results: tuple[Detections, ...]) -> Outcome:
        manifest = self._manifest
        try:
            merged = merge(self._grid, results, manifest.agnostic, self._threshold)
            found = task_of(manifest.head).of_tiles(merged, results)
        except Exception as error:
            return error
        give_names([found], manifest.labels)
        return found
