"""How long-running work tells its caller where it is. Notes and warnings go through `logging`."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, label: str, fraction: float | None = None) -> None: ...


def silent(label: str, fraction: float | None = None) -> None:
    pass


def prefixed(progress: Progress, prefix: str) -> Progress:
    return lambda label, fraction=None: progress(f"{prefix}: {label}", fraction)
