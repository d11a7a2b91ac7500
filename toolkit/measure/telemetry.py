"""What NVML says about the GPU. Read-only, and absent wherever NVML is."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml


def _device(uuid: str) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    return None


def used_mb(uuid: str) -> int | None:
    with suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetMemoryInfo(_device(uuid)).used >> 20
    return None


def other_processes(uuid: str) -> list[int]:
    """The megabytes that each other process holds for computing. Ask while no worker runs."""
    with suppress(pynvml.NVMLError):
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(_device(uuid))
        return [(process.usedGpuMemory or 0) >> 20 for process in running if process.pid != os.getpid()]
    return []


class MemoryWatch:
    """The most GPU memory that this process was seen to hold."""

    def __init__(self, uuid: str | None, baseline_mb: int | None) -> None:
        self._uuid, self._baseline_mb = uuid, baseline_mb
        self._peaks: dict[str, int] = {}

    def look(self) -> None:
        if self._uuid is None:
            return
        with suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(_device(self._uuid)):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    self._saw("process", process.usedGpuMemory >> 20)
        # In a container NVML lists the host's process ids, so only the whole device can be told.
        if self._baseline_mb is not None and (used := used_mb(self._uuid)) is not None:
            self._saw("device", used - self._baseline_mb)

    def _saw(self, scope: str, megabytes: int) -> None:
        self._peaks[scope] = max(megabytes, self._peaks.get(scope, 0))

    @contextmanager
    def polling(self) -> Iterator[None]:
        """For start-up only: a query takes a driver lock, which would show in timed calls."""
        stop = threading.Event()

        def poll() -> None:
            while not stop.wait(0.1):
                self.look()

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def peak(self) -> dict[str, Any] | None:
        scope = next((scope for scope in ("process", "device") if scope in self._peaks), None)
        return {"peak_mb": self._peaks[scope], "scope": scope} if scope else None
