"""The file of results: whole after every image, so that nothing is lost, and a later run can go on with it.

While a run is unfinished, NAME.progress lies beside it. Its first line says how far the results go, and is
rewritten in place, which a full disk allows. Its second says what they depend on.
"""

import fcntl
import json
import logging
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.system.files import has_mark, refuse_overwrite, write_atomic

log = logging.getLogger(__name__)

# The formats are bare, so only their white space can say who wrote them.
_MARK = b" \t \t"
_OPENING, _CLOSING = b"[" + _MARK + b"\n", b"\n]\n"
_PROGRESS_MARK, _PROGRESS_BYTES = b'{"wtk_progress"', 256

ResultEntry = Mapping[str, object]


@dataclass(frozen=True)
class Totals:
    images: int = 0  # or frames, with those that could not be read
    unread: int = 0
    boxes: int = 0
    bytes: int = 0  # of the results, without a list's closing bracket
    crc: int = 0  # of those bytes


class ResultWriter:
    """To standard output. Subclasses write elsewhere."""

    def __init__(self, is_lines: bool = False) -> None:
        self.done, self._is_lines = Totals(), is_lines
        self._closing = b"" if is_lines else _CLOSING

    def add(self, entries: Iterable[ResultEntry], is_unread: bool = False) -> None:
        """One image's."""
        done, rows = self.done, [json.dumps(entry).encode() for entry in entries]
        if is_unread:  # nothing is written yet, so a run that reads no image leaves earlier results alone
            self.done = replace(done, images=done.images + 1, unread=done.unread + 1)
            return
        if self._is_lines:
            text = b"".join(row + b"\n" for row in rows)
            text = b"{" + _MARK + text[1:] if text and not done.bytes else text
        else:
            text = _OPENING * (not done.bytes) + b",\n" * bool(rows and done.boxes) + b",\n".join(rows)
        after = replace(done, images=done.images + 1, boxes=done.boxes + len(rows))
        self._write(text, replace(after, bytes=done.bytes + len(text), crc=zlib.crc32(text, done.crc)))

    def _write(self, text: bytes, after: Totals) -> None:
        sys.stdout.buffer.write(text)
        sys.stdout.buffer.flush()
        self.done = after

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.done.bytes:
                self._write(self._closing, self.done)


class ResultFile(ResultWriter):
    def __init__(self, path: Path, settings: Mapping[str, object], resumes: bool) -> None:
        """`settings` are what the results depend on, by the names that a message gives them.

        Without any, the run cannot be resumed.
        """
        super().__init__(is_lines=path.suffix.lower() in (".jsonl", ".ndjson"))
        self._path, self._settings = path, dict(settings)
        self._progress, self._previous = (Path(f"{path}.{ending}") for ending in ("progress", "previous"))
        self._handles: tuple[int, int] | None = None
        self._opened = ExitStack()
        refuse_foreign_results(path)
        if self._progress.exists() and path.exists():
            with self._progress.open("rb") as file:
                self._lock(file.fileno())
            if resumes:
                self.done = self._earlier()
                log.info("Going on after the first %s.", f"{self.done.images:,}")
            else:
                advice = " --resume would go on with it." * bool(settings)
                log.warning("%s is unfinished, and is begun again.%s", path, advice)
        elif resumes:
            log.info("There is no unfinished run in %s, so this one starts from the beginning.", path)

    def _lock(self, handle: int) -> None:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(
                f"Another run is writing {self._path}. Wait for it, or give -o another name."
            ) from None
        except OSError:
            pass  # a file system without locks

    def _earlier(self) -> Totals:
        again = "Run it as it was, or drop --resume to begin again."
        try:
            first, settings = map(json.loads, self._progress.read_bytes().splitlines())
            done = Totals(**first["wtk_progress"])
        except (ValueError, TypeError, KeyError) as error:
            raise BadInput(f"{self._progress} is damaged. Drop --resume to begin again.") from error
        if changed := [name for name, value in self._settings.items() if settings.get(name) != value]:
            raise BadInput(
                f"The unfinished run in {self._path} differs in its {' and '.join(changed)}. {again}"
            )
        crc, left = 0, done.bytes
        with self._path.open("rb") as file:
            while left and (part := file.read(min(left, 1 << 20))):
                crc, left = zlib.crc32(part, crc), left - len(part)
        if left or crc != done.crc:
            raise BadInput(f"{self._path} has changed since its run stopped. Drop --resume to begin again.")
        return done

    def _open(self) -> tuple[int, int]:
        if not self.done.bytes:
            if self._path.exists() and not self._progress.exists():
                self._path.replace(self._previous)  # a finished run's, kept until this one is finished too
            write_atomic(self._progress, _line(Totals()) + json.dumps(self._settings).encode() + b"\n")
        results, progress = (
            os.open(path, os.O_WRONLY | os.O_CREAT, 0o666) for path in (self._path, self._progress)
        )
        for handle in results, progress:
            self._opened.callback(os.close, handle)
        self._lock(progress)
        os.ftruncate(results, self.done.bytes)
        return results, progress

    def _write(self, text: bytes, after: Totals) -> None:
        results, progress = self._handles = self._handles or self._open()
        content, at = memoryview(text + self._closing), self.done.bytes
        while content:
            written = os.pwrite(results, content, at)
            content, at = content[written:], at + written
        os.pwrite(progress, _line(after), 0)
        self.done = after

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._opened:
            try:
                yield
            except BaseException:
                if self._handles:
                    with suppress(OSError):  # the last image's results may be there in part
                        os.ftruncate(self._handles[0], self.done.bytes + len(self._closing))
                        self._write(b"" if self.done.bytes else _OPENING * (not self._is_lines), self.done)
                    advice = " Add --resume to the same command to go on." * bool(self._settings)
                    log.info(
                        "%s has the results of the first %s.%s", self._path, f"{self.done.images:,}", advice
                    )
                raise
            self._write(b"", self.done)
            assert self._handles
            os.fsync(self._handles[0])
            self._progress.unlink()
            self._previous.unlink(missing_ok=True)


def _line(done: Totals) -> bytes:
    return json.dumps({"wtk_progress": asdict(done)}).encode().ljust(_PROGRESS_BYTES - 1) + b"\n"


def refuse_foreign_results(path: Path) -> None:
    def is_own(path: Path) -> bool:
        # JSON lines without a box are an empty file.
        is_empty = path.is_file() and not path.is_symlink() and not path.stat().st_size
        return is_empty or has_mark(path, _OPENING, b"{" + _MARK, _PROGRESS_MARK)

    for ending in "", ".progress", ".previous":
        refuse_overwrite(Path(f"{path}{ending}"), is_own, "give -o another name")
