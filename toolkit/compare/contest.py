"""Several candidates, each with a package and a report. They prepare side by side, and are timed alone."""

import functools
import logging
import logging.handlers
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from toolkit.analysis.choosing import choose
from toolkit.compare.preparation import count_processes
from toolkit.compare.rows import Request, likely_winner
from toolkit.compare.run import prepared
from toolkit.errors import WtkError, summarise
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import REPORT, Package, open_package
from toolkit.package.manifest import Recipe
from toolkit.records.candidates import Contest, Entrant
from toolkit.records.reader import save
from toolkit.records.schema import Report, Tiles
from toolkit.system.memory import huge_pages
from toolkit.system.privacy import shareable, shareable_path
from toolkit.system.progress import Progress, prefixed
from toolkit.system.subprocesses import run_worker
from toolkit.system.tasks import WorkerGroup
from toolkit.system.threads import cores

log = logging.getLogger(__name__)

_LEAST_CORES, _LEAST_BYTES = 4, 8 << 30  # for each candidate that prepares

Measure = Callable[[Progress], Iterator[Report]]


@dataclass(frozen=True)
class Entry:
    name: str
    package: Path
    report: Path
    recipe: Recipe | None = None  # None: the package is there already
    auto_size: bool = False
    failure: WtkError | None = None  # that is known before any work
    tiles: Tiles | None = None  # in place of the request's


@dataclass(frozen=True)
class _Room:
    sharers: int
    places: threading.Semaphore
    unprepared: set[str]


def run_contest(
    entries: Sequence[Entry], request: Request, folder: Path, progress: Progress, timeline: Timeline
) -> Generator[Contest, None, None]:
    """Yields the result each time that it has been saved; the last one is complete."""
    # Those of one package take turns, since the first builds its engines.
    sharers = _count_sharers(len({each.package for each in entries}), request)
    entrants = {
        each.name: Entrant(name=each.name, package=shareable_path(str(each.package))) for each in entries
    }

    def record(name: str, **outcome: object) -> None:
        entrants[name] = entrants[name].model_copy(update=outcome)

    def fail(name: str, error: Exception) -> None:
        why = str(error) if isinstance(error, WtkError) else summarise(error)
        log.warning("%s failed, and the others go on. %s", name, why)
        record(name, failure=shareable(why))

    def saved(complete: bool) -> Contest:
        contest = choose(list(entrants.values()), complete)
        contest = contest.model_copy(update={"command": request.command, "seconds": timeline.now()})
        save(folder / REPORT, contest)
        return contest

    with ExitStack() as stack:
        ready = dict[str, Measure]()
        room = _Room(sharers, threading.Semaphore(sharers), set(entrants))
        with WorkerGroup(progress) as tasks:
            started = {
                each.name: tasks.start(functools.partial(_prepare, each, request, room, stack))
                for each in entries
            }
            for name, future in started.items():
                try:
                    ready[name] = future.result()
                except (WtkError, OSError) as error:
                    fail(name, error)
        for name, measure in ready.items():
            yield saved(complete=False)
            log.info("Timing %s.", name)
            try:
                *_, report = measure(prefixed(progress, name))
                record(name, report=report)
            except (WtkError, OSError) as error:
                fail(name, error)
    yield saved(complete=True)


def previews_of(folder: Path) -> Path:
    """They show the user's images, so they lie outside the folder that may be passed on."""
    named = folder.resolve() if folder.name in ("", "..") else folder
    return named.with_name(f"{named.name}.previews")


def _count_sharers(count: int, request: Request) -> int:
    room = cores() // _LEAST_CORES, psutil.virtual_memory().available // _LEAST_BYTES
    most = (
        count_processes(request) // 2 if request.device == "cuda" else count
    )  # a reference and an engine each
    return max(1, min(count, most, *room)) if request.protocol.side_by_side else 1


def _prepare(entry: Entry, request: Request, room: _Room, stack: ExitStack, progress: Progress) -> Measure:
    timeline, told = Timeline(), prefixed(progress, entry.name)
    with room.places, ExitStack() as leaving:
        leaving.callback(room.unprepared.discard, entry.name)
        if entry.failure:
            raise entry.failure
        if entry.recipe:
            # A few more than its share, since the others are not always busy.
            threads = {"OMP_NUM_THREADS": str(cores() // room.sharers + 2), "OMP_WAIT_POLICY": "PASSIVE"}
            with timeline.step("export", "export"):
                remarks = run_worker(
                    _export, (entry, request), told, env=threads if room.sharers > 1 else None
                )
            for level, text in remarks:
                log.log(level, "%s: %s", entry.name, text)
        package = open_package(entry.package)
        sharers = min(room.sharers, len(room.unprepared))
        own = _narrowed(replace(request, tiles=entry.tiles or request.tiles), package)
        return stack.enter_context(prepared(package, own, entry.report, told, timeline, sharers))


def _narrowed(request: Request, package: Package) -> Request:
    if fixed := package.manifest.fixed_batch:
        request = replace(request, batches=(fixed,))
    return likely_winner(package, request)


def _export(job: tuple[Entry, Request], progress: Progress) -> list[tuple[int, str]]:
    """Returns what it logged, for its parent to say."""
    entry, request = job
    assert entry.recipe
    logger = logging.getLogger("toolkit")
    logger.setLevel(logging.INFO)
    logger.addHandler(kept := logging.handlers.BufferingHandler(1000))
    preview = previews_of(entry.package.parent) / f"{entry.name}.jpg"
    with huge_pages():
        from toolkit.export.run import export

        export(
            entry.recipe,
            entry.package,
            request.precisions,
            request.images,
            progress,
            True,
            entry.auto_size,
            preview,
        )
    return [(each.levelno, each.getMessage()) for each in kept.buffer]
