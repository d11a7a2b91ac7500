"""Saying that a limit has cost boxes: once for each limit, since a video would repeat it at every frame."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from toolkit.package.manifest import Manifest
from toolkit.runtime.nms import MOST_CANDIDATES

log = logging.getLogger(__name__)

_IS_WATCHED = ContextVar("limits are watched", default=True)


@contextmanager
def unwatched() -> Iterator[None]:
    """For wtk's own calls on this thread, at thresholds that no user chose."""
    token = _IS_WATCHED.set(False)
    try:
        yield
    finally:
        _IS_WATCHED.reset(token)


class Limits:
    def __init__(self, manifest: Manifest) -> None:
        self.most_boxes = manifest.max_detections
        cuts = [each.outputs[0].shape[0] or 0 for each in manifest.variants if each.is_cut]
        self._graph_rows = min(cuts, default=None)
        self.said: dict[str, str] = {}

    def check_candidates(self, passed: int) -> None:
        if passed > MOST_CANDIDATES:
            self._say(
                "candidates",
                f"An image has {passed:,} candidates above the threshold, and NMS takes the best "
                f"{MOST_CANDIDATES:,}, so weak boxes may be lost. Raise the threshold.",
            )
        elif passed == self._graph_rows:
            self._say(
                "graph",
                f"The graph keeps an image's best {passed:,} candidates, and all of them are above the "
                "threshold, so weak boxes may be lost. Raise the threshold.",
            )

    def check_boxes(self, count: int) -> None:
        if self.most_boxes and count > self.most_boxes:
            self._say(
                "boxes",
                f"An image has {count:,} boxes, and the model's own limit keeps {self.most_boxes:,}. "
                "Raise the threshold, or raise that limit in the model and export it again.",
            )

    def _say(self, limit: str, message: str) -> None:
        if limit not in self.said and _IS_WATCHED.get():
            self.said[limit] = message
            log.warning("%s", message)
