"""What NVML says about the GPU. Read-only, and absent wherever NVML is."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml

from toolkit.records.schema import Memory, MemoryScope

# NVML's bits for why the clocks are held down.
_THROTTLES = {"heat": 0x20 | 0x40, "power": 0x4, "hardware": 0x8 | 0x80, "settings": 0x2}


def _throttled(device: object) -> tuple[str, ...]:
    reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(device)
    return tuple(name for name, bits in _THROTTLES.items() if reasons & bits)


_READINGS: dict[str, Callable[[object], Any]] = {
    "clock_mhz": lambda device: pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda device: pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_MEM),
    "temperature_c": lambda device: pynvml.nvmlDeviceGetTemperature(device, pynvml.NVML_TEMPERATURE_GPU),
    "power_w": lambda device: round(pynvml.nvmlDeviceGetPowerUsage(device) / 1000, 1),
    "power_limit_w": lambda device: round(pynvml.nvmlDeviceGetEnforcedPowerLimit(device) / 1000, 1),
    "gpu_busy": lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu,
    "gpu_used_mb": lambda device: pynvml.nvmlDeviceGetMemoryInfo(device).used >> 20,
    "throttled": _throttled,
}


@functools.cache
def _device(uuid: str) -> object:
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:  # CUDA gives a MIG slice's id without saying that it is one
        return pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))


def _card(uuid: str) -> object:
    """A MIG slice has its own memory and processes. Clocks, heat and power are those of the whole card."""
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceIsMigDeviceHandle(_device(uuid)):
            return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(_device(uuid))
    return _device(uuid)


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    return None


def used_mb(uuid: str) -> int | None:
    return read(uuid, "gpu_used_mb").get("gpu_used_mb")


def processes(uuid: str) -> list[tuple[int, int]] | None:
    """The id and the megabytes of each process that computes. In a container, the ids are the host's."""
    with suppress(pynvml.NVMLError):
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(_device(uuid))
        return [(process.pid, (process.usedGpuMemory or 0) >> 20) for process in running]
    return None


def other_processes(uuid: str) -> list[int]:
    """The megabytes that each other process holds for computing. Ask while no worker runs."""
    return [megabytes for pid, megabytes in processes(uuid) or () if pid != os.getpid()]


def read(uuid: str, *names: str) -> dict[str, Any]:
    """The readings that are named, or all of them, less those that this GPU does not give."""
    found = {}
    for name in names or _READINGS:
        with suppress(pynvml.NVMLError):
            found[name] = _READINGS[name]((_device if name == "gpu_used_mb" else _card)(uuid))
    return found


def cards() -> list[tuple[str, int]]:
    """The name and the megabytes of every GPU that the driver knows, visible to CUDA or not."""
    found = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            found.append((pynvml.nvmlDeviceGetName(handle), 0))
            with suppress(pynvml.NVMLError):  # a card that is cut into slices may keep this to itself
                found[-1] = found[-1][0], pynvml.nvmlDeviceGetMemoryInfo(handle).total >> 20
    return found


class MemoryWatch:
    """The most GPU memory that this process was seen to hold."""

    def __init__(self, uuid: str | None, baseline_mb: int | None) -> None:
        self._uuid, self._baseline_mb = uuid, baseline_mb
        self._peaks: dict[MemoryScope, int] = {}

    def look(self) -> None:
        if self._uuid is None:
            return
        for pid, megabytes in processes(self._uuid) or ():
            if pid == os.getpid() and megabytes:
                self._saw("process", megabytes)
        # In a container NVML lists the host's process ids, so only the whole device can be told.
        if self._baseline_mb is not None and (used := used_mb(self._uuid)) is not None:
            self._saw("device", used - self._baseline_mb)

    def _saw(self, scope: MemoryScope, megabytes: int) -> None:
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

    def peak(self) -> Memory | None:
        scope: MemoryScope = "process" if "process" in self._peaks else "device"
        return Memory(peak_mb=self._peaks[scope], scope=scope) if self._peaks else None
