"""Opening a video file or a URL, and naming it without its secrets."""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from toolkit.errors import BadInput, Unavailable
from toolkit.images.admission import check_size

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv", ".wmv"}
SUFFIXES |= {".h264", ".264", ".h265", ".hevc", ".3gp"}
TIMEOUT_S = 30  # for a URL that gives nothing
_READ_BYTES = 256 << 10  # each read takes two turns at the GIL
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]+)?")
_PLAYLISTS = b"ffconcat", b"#EXTM3U", b"v=0", b"<MPD"

Source = str | os.PathLike[str]


def is_url(source: Source) -> bool:
    return isinstance(source, str) and bool(re.match(r"(?i)(?!file:)[a-z][a-z0-9+.-]*://", source))


def _path(source: Source) -> Path:
    return Path(re.sub(r"(?i)^file://", "", source) if isinstance(source, str) else source)


def is_live(source: Source) -> bool:
    """Whether it may give frames only as they happen, and cannot be opened twice."""
    return is_url(source) or _path(source).is_fifo()


def name_of(source: Source) -> str:
    """Of a URL, only the scheme, the host and the port. Cameras put passwords in the path too."""
    if not is_url(source):
        return os.fspath(source)
    scheme, _, rest = str(source).partition("://")
    authority, *others = re.split("[/?#]", rest, maxsplit=1)
    host = authority.rpartition("@")[2]
    # A password with a slash that is not escaped makes the user's name look like the host.
    is_user = (
        "@" in "".join(others) and "@" not in authority and re.fullmatch(r"(?!localhost:)[^.\[]*:.*", host)
    )
    if is_user or not _HOST.fullmatch(host):
        host = re.split("[/?#]", rest.rpartition("@")[2])[0]
    return f"{scheme}://{host if _HOST.fullmatch(host) else '...'}"


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise Unavailable("Video needs PyAV. Install it: pip install 'wtk[video]'") from error
    return av


@contextmanager
def open_video(source: Source) -> Iterator[Any]:
    """Its video stream. FFmpeg's errors inside the block become `BadInput`."""
    av, name = import_av(), name_of(source)
    if not is_url(source) and not _path(source).exists():
        raise BadInput(f"The video {name} does not exist. Check the path.")
    with ExitStack() as stack:
        try:
            container = _open_url(str(source)) if is_url(source) else _open_file(_path(source), stack)
            stream = stack.enter_context(container).streams.best("video")
            if stream is None or stream.codec_context is None:
                raise BadInput(f"{name} holds no video that can be decoded. Give a video file.")
            check_size(f"A frame of {name}", shown_width(stream, stream.width), stream.height)
            yield stream
        except (av.ExitError, av.error.TimeoutError):
            raise BadInput(
                f"{name} timed out: it sent nothing for {TIMEOUT_S} s. Check the source and the connection."
            ) from None
        except av.FFmpegError as error:
            raise BadInput(
                f"{name} cannot be read as a video ({error.strerror}). {_remedy(source)}."
            ) from None


def shown_width(stream: Any, width: int) -> int:
    """Once its pixels are square."""
    return max(1, round(width * (stream.sample_aspect_ratio or 1)))


def _open_url(url: str) -> Any:
    # By default FFmpeg trusts any certificate. Python knows where this system keeps those that are trusted.
    trusted = ssl.get_default_verify_paths().cafile
    options = {"tls_verify": "1"} | ({"ca_file": trusted} if trusted else {})
    return import_av().open(url, timeout=TIMEOUT_S, metadata_errors="replace", container_options=options)


def _open_file(path: Path, stack: ExitStack) -> Any:
    """FFmpeg gets this one file and no protocol, so it cannot follow a playlist to any other."""
    try:
        file = stack.enter_context(path.open("rb", buffering=0))
    except OSError as error:
        raise BadInput(f"The video {path} cannot be opened ({error.strerror}). Check the path.") from None
    options = {"protocol_whitelist": "none"}
    return import_av().open(
        file, metadata_errors="replace", container_options=options, buffer_size=_READ_BYTES
    )


def _remedy(source: Source) -> str:
    if is_url(source):
        is_secure = name_of(source).lower().partition(":")[0] in ("https", "rtsps", "rtmps", "tls")
        own = ". If its certificate is your own, name that file in SSL_CERT_FILE" * is_secure
        return f"Check the address and the connection{own}"
    if _path(source).is_file():
        with _path(source).open("rb") as file:
            if any(map(file.read(200).__contains__, _PLAYLISTS)):
                return "It is a playlist, which wtk does not follow. Give the video itself"
    return "Replace it, or save it anew"
