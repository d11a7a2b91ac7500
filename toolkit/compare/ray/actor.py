"""What runs on a node: it takes in the files, and does an ordinary comparison there a row at a time."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

from toolkit.compare.rows import Request, plan_rows, to_measure
from toolkit.compare.run import compare
from toolkit.errors import Unavailable
from toolkit.package.folder import REPORT, open_package
from toolkit.records.schema import Report, RowKey
from toolkit.runtime.gpu.cuda import probe
from toolkit.system.scratch import scratch_folder

PACKAGE, IMAGES = "package", "images"


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())


class NodeActor:
    def __init__(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self._cleanup = ExitStack()
        self._root = self._cleanup.enter_context(scratch_folder())
        # So that `close` clears a comparison that is cut short too.
        tempfile.tempdir = os.environ["TMPDIR"] = str(self._root)
        self._doing, self._warnings = "starting", _Warnings()
        self._reports: Iterator[Report] = iter(())
        logging.getLogger("toolkit").addHandler(self._warnings)

    def check_node(self, on_gpu: bool) -> str:
        """The node's id, once it is known to have what Ray says that it has."""
        import ray

        if on_gpu and (why := probe()[1]):
            raise Unavailable(f"Ray lists a GPU on its node, but {why}. Fix the node, or use --device cpu.")
        if (nice := os.getpriority(os.PRIO_PROCESS, 0)) > 0:
            logging.getLogger(__name__).warning(
                "It measures at nice %d, which can slow it on a busy node.", nice
            )
        return ray.get_runtime_context().get_node_id()

    def append(self, name: str, content: bytes) -> None:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content)

    def begin(self, request: Request) -> list[RowKey]:
        """The rows that `step` will measure, in order."""
        package = open_package(self._root / PACKAGE)
        request = replace(request, images=sorted((self._root / IMAGES).glob("*/*")))
        self._reports = compare(package, request, self._root / REPORT, self._progress)
        return to_measure(plan_rows(package, request), request)

    def step(self) -> Report:
        return next(self._reports)

    def _progress(self, label: str, fraction: float | None = None) -> None:
        self._doing = label

    def status(self) -> tuple[str, list[str]]:
        texts, self._warnings.texts = self._warnings.texts, []
        return self._doing, texts

    def close(self) -> None:
        self._cleanup.close()
