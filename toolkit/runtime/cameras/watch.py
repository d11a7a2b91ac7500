"""What `Detector.watch` returns, and the threads behind it."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, Self

from toolkit.errors import BadInput
from toolkit.package.literals import Decode
from toolkit.runtime.cameras.board import Board
from toolkit.runtime.cameras.channel import Channel, SourceStats
from toolkit.runtime.cameras.decoders import GPU_THREADS, DecoderPool
from toolkit.runtime.cameras.readers import Link, Reader, WatchParts
from toolkit.runtime.detections import Detections
from toolkit.runtime.frame import Frame
from toolkit.runtime.job import Options
from toolkit.runtime.scheduling.scheduler import Scheduler
from toolkit.runtime.video.opening import VideoSource, import_av, is_live, local_path, name_of
from toolkit.system.collector import freeze_heap
from toolkit.system.huddling import some_core
from toolkit.system.threads import daemons, join_briefly

THREAD_NAME = "wtk-watch"
MOST_CAMERAS = 1024
_MANY_CAMERAS = 48  # from which their threads share a core, and the heap is frozen
_MOST_FILES = 16  # that are open at once
_LOOK_S = 0.2  # between looks at whether the detector has been closed
_LAST_READ_S = 1.0

Given = VideoSource | int | Link  # a URL, a file, or a device by its path or its number
VideoSources = Mapping[Any, Given] | Iterable[Given] | Given


def links_of(sources: VideoSources) -> dict[Hashable, Link]:
    """Whatever is wrong with them is said now."""
    import_av()
    given: dict[Hashable, object] = {0: sources}
    if isinstance(sources, Mapping):
        given = dict(sources)
    elif isinstance(sources, Iterable) and not isinstance(sources, str | bytes):
        given = dict(enumerate(sources))
    if not given:
        raise BadInput("watch has no sources. Give it a list or a dict of URLs, devices and files.")
    links = {key: _link(each) for key, each in given.items()}
    if (cameras := sum(map(_is_camera, links.values()))) > MOST_CAMERAS:
        raise BadInput(f"{cameras:,} cameras are over the limit of {MOST_CAMERAS:,}. Use several processes.")
    return links


def _link(given: object) -> Link:
    if isinstance(given, Link):
        return given
    if type(given) is int and given >= 0:
        return Link(f"/dev/video{given}")
    if not isinstance(given, str | os.PathLike):
        raise BadInput(
            f"A source is a {type(given).__name__}. Give a URL, a path, or the number of a device."
        )
    if not is_live(given) and not local_path(given).is_file():
        what = "is a folder" if Path(given).is_dir() else "does not exist"
        raise BadInput(f"The video {name_of(given)} {what}. Give a video file, or a URL with its scheme.")
    return Link(given)


def _is_camera(link: Link) -> bool:
    return type(link) is not Link or is_live(link.source)


class Watch:
    """Gives each frame with its result. Leaving a `for` loop over it, closing it or dropping it stops it."""

    def __init__(
        self,
        links: Mapping[Hashable, Link],
        scheduler: Scheduler,
        options: Options,
        fps: float | None,
        decode: Decode,
        gpu: int,
        timeout_s: float,
        detector: object,
    ) -> None:
        self._crew, self._detector = scheduler.crew, detector  # which would close if it were dropped
        self._channels = [Channel(key, name_of(each.source), _is_camera(each)) for key, each in links.items()]
        self._board = board = Board(scheduler, options, fps, self._channels)
        are_many = decode != "cpu" and sum(each.is_live for each in self._channels) >= _MANY_CAMERAS
        shared = WatchParts(
            board, DecoderPool(board), decode, gpu, timeout_s, some_core() if are_many else None
        )
        threads = list[Thread]()
        # The threads hold only `shared`, so dropping this object ends them.
        self._stop = weakref.finalize(
            self, _stop, shared, threads, os.getpid(), freeze_heap() if are_many else None
        )
        readers = {each: Reader(each, links[each.key], shared) for each in self._channels}
        cameras = [reader for each, reader in readers.items() if each.is_live]
        files = deque(reader for each, reader in readers.items() if not each.is_live)
        decoders = min(len(cameras), options.workers if decode == "cpu" else GPU_THREADS)
        threads += daemons(decoders, f"{THREAD_NAME}-decoder", shared.decoders.serve)
        threads += daemons(min(len(links), options.workers), f"{THREAD_NAME}-dispatcher", board.dispatch)
        threads += daemons(min(len(files), _MOST_FILES), f"{THREAD_NAME}-files", _play_in_turn, files)
        for reader in cameras:
            threads += daemons(1, f"{THREAD_NAME}-camera", reader.run)

    def stats(self) -> dict[Hashable, SourceStats]:
        """For each source, by its key or its index. Any thread may ask, also after the end."""
        return self._board.stats()

    def __iter__(self) -> Iterator[tuple[Frame, Detections]]:
        with self:
            while pair := self._next():
                yield pair

    def __next__(self) -> tuple[Frame, Detections]:
        if pair := self._next():
            return pair
        raise StopIteration

    def _next(self) -> tuple[Frame, Detections] | None:
        while (shot := self._board.take(_LOOK_S)) is None:
            if self._board.has_ended:
                self._end()
                return None
            self._crew.check()
        if isinstance(shot.outcome, Exception):
            self.close()
            raise shot.outcome
        assert shot.frame and shot.outcome is not None
        return shot.frame, shot.outcome

    def _end(self) -> None:
        """A source's failure has waited, so as not to hold up the others."""
        was_running = self._stop.alive
        self.close()
        for channel in self._channels if was_running else ():
            if channel.state == "failed" and channel.error:
                raise channel.error

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _play_in_turn(files: deque[Reader]) -> None:
    with suppress(IndexError):
        while True:
            files.popleft().run()


def _stop(shared: WatchParts, threads: Sequence[Thread], pid: int, thaw: Callable[[], None] | None) -> None:
    """A camera that is silent is not waited for. Its thread ends at the timeout."""
    if thaw:
        thaw()
    if os.getpid() == pid:
        shared.board.close()
        shared.decoders.close()
        deadline = time.monotonic() + _LAST_READ_S
        for thread in threads:
            join_briefly([thread], max(0, deadline - time.monotonic()))
