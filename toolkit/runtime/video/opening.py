"""Opening a video file or a URL, and naming it without its secrets."""

import os
import re
import ssl
import time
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

VideoSource = str | os.PathLike[str]


class Refused(BadInput):
    """Trying again would not help."""


class Missing(Refused):
    """A server has no such file."""


class Lost(Unavailable):
    """A camera that had begun. Its `args` lack the remedy, which is not for those who reconnect."""

    def __str__(self) -> str:
        return f"{super().__str__()} Open it again, or use detector.watch, which reconnects."


def is_device(source: VideoSource) -> bool:
    return bool(re.fullmatch(r"/dev/(video\d+|v4l/.+)", os.fspath(source)))


def is_camera(source: VideoSource, stream: Any) -> bool:
    """Whether it has no end of its own. A URL may also be that of a recording, which states its length."""
    container = stream.container
    has_size = (container.size or 0) > 0 and not is_segmented(stream)  # which would be its playlist's
    return is_device(source) or (is_url(source) and not (container.duration or has_size))


def is_segmented(stream: Any) -> bool:
    return stream.container.format.name in ("hls", "dash")


def recording_in(source: VideoSource) -> str | None:
    """The file's name, if this is plainly the URL of a video file."""
    plain = re.fullmatch(r"https?://[^?#]*/([\w.-]+)([?#].*)?", os.fspath(source))
    return plain[1] if plain and Path(plain[1]).suffix.lower() in SUFFIXES else None


def lost(source: VideoSource, why: str) -> Lost:
    return Lost(f"{name_of(source)} was lost: {why}.")


def is_url(source: VideoSource) -> bool:
    return isinstance(source, str) and bool(re.match(r"(?i)(?!file:)[a-z][a-z0-9+.-]*://", source))


def local_path(source: VideoSource) -> Path:
    return Path(re.sub(r"(?i)^file://", "", source) if isinstance(source, str) else source)


def is_live(source: VideoSource) -> bool:
    """Whether it may give frames only as they happen, and cannot be opened twice."""
    return is_url(source) or is_device(source) or local_path(source).is_fifo()


def name_of(source: VideoSource) -> str:
    """Without secrets, also in a URL that is mistyped."""
    if is_url(source) or os.path.lexists(source):
        return _plain_name(source)
    url = re.search(r"(?i)([a-z][a-z0-9+.-]+):/+(.*)", os.fspath(source))
    if url and url[1].lower() != "file":
        return _plain_name(f"{url[1]}://{url[2]}")
    return re.sub(r":.*@", ":...@", os.fspath(source))


def _plain_name(source: VideoSource) -> str:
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
def open_video(source: VideoSource, timeout_s: float | None = None) -> Iterator[Any]:
    """Its video stream. FFmpeg's errors inside the block become `BadInput`, or for a camera `Unavailable`."""
    av, name, stream, was_camera = import_av(), name_of(source), None, False
    timeout_s, started = timeout_s or TIMEOUT_S, time.monotonic()
    if not is_url(source) and not local_path(source).exists():
        raise BadInput(f"The video {name} does not exist. Check the path.")
    if not is_url(source) and local_path(source).is_file() and not local_path(source).stat().st_size:
        raise BadInput(f"{name} is empty, and cannot be read as a video. Replace it.")
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(_open(source, timeout_s, stack)).streams.best("video")
            if stream is None or stream.codec_context is None:
                raise BadInput(f"{name} holds no video that can be decoded. Give a video file.")
            check_size(f"A frame of {name}", shown_width(stream, stream.width), stream.height)
            was_camera = is_camera(source, stream)
            yield stream
        except (av.ExitError, av.error.TimeoutError):
            why = f"it sent nothing for {timeout_s:g} s"
            remedy = "Check the source and the connection"
            raise (
                lost(source, why) if was_camera else BadInput(f"{name} timed out: {why}. {remedy}.")
            ) from None
        except (av.HTTPUnauthorizedError, av.HTTPForbiddenError):
            raise Refused(f"{name} refuses the user name or the password. Check them in its URL.") from None
        except av.ProtocolNotFoundError:
            raise Refused(f"{name} has a scheme that FFmpeg does not know. Check how it is spelt.") from None
        except av.FFmpegError as error:
            is_mute = stream is None and is_url(source) and time.monotonic() - started >= timeout_s
            why = f"no answer in {timeout_s:g} s" if is_mute else error.strerror
            is_missing = isinstance(error, av.HTTPNotFoundError) and recording_in(source)
            unread = (Missing if is_missing else BadInput)(
                f"{name} cannot be read as a video ({why}). {_remedy(source)}."
            )
            raise (lost(source, error.strerror) if was_camera else unread) from None


def _open(source: VideoSource, timeout_s: float, stack: ExitStack) -> Any:
    if is_device(source):
        return import_av().open(os.fspath(source), format="v4l2", timeout=timeout_s)
    return _open_url(str(source), timeout_s) if is_url(source) else _open_file(local_path(source), stack)


def shown_width(stream: Any, width: int) -> int:
    """Once its pixels are square."""
    return max(1, round(width * (stream.sample_aspect_ratio or 1)))


def _open_url(url: str, timeout_s: float) -> Any:
    # By default FFmpeg trusts any certificate. Python knows where this system keeps those that are trusted.
    trusted = ssl.get_default_verify_paths().cafile
    options = {"tls_verify": "1"} | ({"ca_file": trusted} if trusted else {})
    if re.match("(?i)rtsps?:", url):
        # UDP loses packets under load. And the description has the format, so FFmpeg need not watch for it.
        options |= {"rtsp_transport": "tcp", "analyzeduration": "300000", "fpsprobesize": "0"}
    return import_av().open(url, timeout=timeout_s, metadata_errors="replace", container_options=options)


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


def _remedy(source: VideoSource) -> str:
    if is_url(source):
        is_secure = name_of(source).lower().partition(":")[0] in ("https", "rtsps", "rtmps", "tls")
        own = ". If its certificate is your own, name that file in SSL_CERT_FILE" * is_secure
        return f"Check the address and the connection{own}"
    if local_path(source).is_file():
        with local_path(source).open("rb") as file:
            if any(map(file.read(200).__contains__, _PLAYLISTS)):
                return "It is a playlist, which wtk does not follow. Give the video itself"
    return "Replace it, or save it anew"
