"""One GPU type's comparison, driven from here. If its node is lost, another of that type takes over."""

import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from toolkit.analysis.assessment import assess
from toolkit.compare.ray import cluster
from toolkit.compare.ray.actor import NodeActor
from toolkit.compare.rows import Request
from toolkit.errors import Unavailable, WtkError, summarise
from toolkit.records.formatting import outcome
from toolkit.records.schema import Report, Row, RowKey

log = logging.getLogger(__name__)

_CHUNK = 32 << 20


@dataclass(frozen=True)
class Shipment:
    request: Request
    files: Mapping[str, Path | bytes]  # by their names on the node
    variables: Mapping[str, str]


class GpuTypeRun:
    def __init__(self, kind: str, shipment: Shipment) -> None:
        self.kind, self.doing = kind, "starting"
        self.report: Report | None = None
        self._shipment, self._on_gpu = shipment, shipment.request.device == "cuda"
        self._actor: Any = None
        self.stopping = threading.Event()
        self._node, self._measuring = "", False
        self._settled: dict[RowKey, Row] = {}
        self._todo: list[RowKey] = []

    def run(self) -> Iterator[None]:
        """Yields whenever `report` has changed. Raises only if there is none."""
        lost: list[str] = []
        reason = "Its nodes have left the cluster."
        while nodes := self._nodes(lost):
            try:
                yield from self._attempt(nodes[0])
                return
            except RayError as error:
                lost.append(self._node)
                reason = _cause(error)
                log.warning("%s: %s", self.kind, reason)
                if self._measuring:
                    # Not tried again: a row that took its node down would take the next one too.
                    self._fail(self._todo.pop(0), reason)
                    if not self._todo:
                        break
            except WtkError as error:
                reason = str(error)
                break
            finally:
                self._close()
        if self.report is None:
            raise WtkError(reason) if lost else Unavailable(reason)
        for key in self._todo:
            self._fail(key, f"No {self.kind} worker was left for it. {reason}")
        rows = tuple(self._settled.get(row.key, row) for row in self.report.rows)
        self.report = assess(self.report.model_copy(update={"rows": rows, "complete": True}))
        yield

    def _nodes(self, lost: list[str]) -> list[cluster.Node]:
        """Nodes that have not lost a worker come first. A node is dropped after losing two."""
        nodes = [node for node in cluster.usable_nodes(self._on_gpu) if node.kind == self.kind]
        left = [node for node in nodes if lost.count(node.id) < 2]
        return sorted(left, key=lambda node: lost.count(node.id)) if len(lost) <= 2 * len(nodes) else []

    def _fail(self, key: RowKey, reason: str) -> None:
        self._settled[key] = Row(**dict(key), status="failed", reason=reason)

    def _attempt(self, node: cluster.Node) -> Iterator[None]:
        shipment, self._measuring = self._shipment, False
        # A second thread answers `status` and `close` during a row.
        actor = ray.remote(NodeActor).options(**cluster.placement(node, self._on_gpu), max_concurrency=2)
        self._actor, self._node = actor.remote(shipment.variables), node.id
        self.doing = "waiting for a free GPU" if self._on_gpu else "waiting for a free node"
        self._node = self._get(self._actor.check_node.remote(self._on_gpu))
        self._ship()
        request = replace(shipment.request, settled=tuple(self._settled.values()))
        self._todo, self._measuring = self._get(self._actor.begin.remote(request)), True
        while True:
            report = self.report = self._get(self._actor.step.remote(), is_row=True)
            key = self._todo.pop(0)
            row = self._settled[key] = next(row for row in report.rows if row.key == key)
            log.info("%s, %s: %s", self.kind, key.name, outcome(row))
            yield
            if not self._todo:
                return

    def _ship(self) -> None:
        for done, (name, source) in enumerate(self._shipment.files.items()):
            self.doing = f"sending file {done + 1} of {len(self._shipment.files)}"
            for chunk in _chunks(source):
                self._get(self._actor.append.remote(name, chunk))

    def _get(self, answer: Any, is_row: bool = False) -> Any:
        """The node applies --timeout to a measurement. This applies it to everything else."""
        deadline = time.monotonic() + self._shipment.request.patience_s
        while not self.stopping.is_set():
            try:
                return ray.get(answer, timeout=1)
            except GetTimeoutError:
                if is_row and self._poll_status():
                    deadline = time.monotonic() + self._shipment.request.patience_s
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"No answer came for {self._shipment.request.patience_s:g} s while {self.doing}. "
                        "Free the cluster, or raise --timeout."
                    ) from None
            except RayTaskError as error:
                if isinstance(error.cause, WtkError):
                    raise error.cause from None
                raise Unavailable(
                    f"{summarise(error.cause)}. Check what is installed on its nodes."
                ) from error

        raise InterruptedError

    def _poll_status(self) -> bool:
        with suppress(GetTimeoutError):
            self.doing, warnings = ray.get(self._actor.status.remote(), timeout=5)
            for text in warnings:
                log.warning("%s: %s", self.kind, text)
            return True
        return False

    def _close(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            with suppress(RayError):
                ray.get(actor.close.remote(), timeout=5)
            ray.kill(actor)


def _cause(error: RayError) -> str:
    """Ray's own words are long, and go to --verbose. A library that a node lacks is worth naming."""
    log.debug("Ray says: %s", error)
    if lacking := re.search(r"No module named '[\w.]+'", str(error)):
        return f"Its worker could not start ({lacking[0]}). Install wtk's dependencies on its nodes."
    return "Its worker was lost: the node or the process died. See that node's logs, and run it again."


def _chunks(source: Path | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as file:
        yield file.read(_CHUNK)  # even if empty, so that the file exists
        while chunk := file.read(_CHUNK):
            yield chunk
