"""Every failure that wtk can explain. A message gives the cause, then the remedy."""

import difflib
import re
from collections.abc import Collection

# Names that other tools use. By its spelling, "gpu" would be nearest to "cpu".
_SYNONYMS = {
    "tensorrt": "trt",
    "onnx": "ort",
    "onnxruntime": "ort",
    "gpu": "cuda",
    "cuda": "gpu",
    "half": "fp16",
}


def printable(text: str) -> str:
    """Control codes spelt out, so that a name in a file cannot drive the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class WtkError(Exception):
    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class CheckFailed(WtkError):
    """The work ran, and its result is not good enough."""


class BadInput(WtkError, ValueError):
    """An argument, a file or a model cannot be used as given."""

    exit_status = 2


class Unavailable(WtkError):
    """The machine lacks a device or a library that was asked for."""

    exit_status = 3


class Overloaded(WtkError):
    """More requests are waiting than the detector's `max_queue` allows."""


def did_you_mean(typed: object, choices: Collection[str]) -> str:
    """A sentence that names the nearest choice, after a space; or nothing, if none is near."""
    word = str(typed).strip().lower()
    near = (
        [_SYNONYMS[word]] if _SYNONYMS.get(word) in choices else difflib.get_close_matches(word, choices, 1)
    )
    return f" Did you mean {near[0]}?" if near else ""


def summarise(error: BaseException, limit: int = 400) -> str:
    """One line of a library's error, to quote inside a message."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    # TorchScript puts the cause after its own traceback; everyone else puts it first.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    if not line.startswith(type(error).__name__):
        line = f"{type(error).__name__}: {line}"
    return line.rstrip(".: ") if len(line) <= limit else line[:limit] + "…"
