"""Watching a worker and its machine from outside, so that the watching is not in the timed calls."""

import time
from contextlib import suppress

import psutil

from toolkit.measure import telemetry

_SHORTEST_S = 0.2  # the kernel counts CPU time in ticks of 10 ms


class Sensors:
    """Make it before the worker starts, then tell it which process to `follow`."""

    def __init__(self, gpu_uuid: str | None) -> None:
        self._uuid = gpu_uuid
        self._earlier = set(self._gpu_pids())
        self._load: dict[str, float] = {}

    def _gpu_pids(self) -> list[int]:
        return [pid for pid, _ in (self._uuid and telemetry.processes(self._uuid)) or ()]

    def follow(self, pid: int) -> None:
        """CPU time is counted from now."""
        self._process, listed = psutil.Process(pid), self._gpu_pids()
        # In a container NVML gives the host's ids: the worker is then the one that is new.
        new = [each for each in listed if each not in self._earlier]
        self._gpu_pid = pid if pid in listed else new[0] if len(new) == 1 else None
        self._times, self._load = self._cpu_times(), {}

    def _cpu_times(self) -> tuple[float, float, float]:
        own, host = self._process.cpu_times(), psutil.cpu_times()
        busy = sum(getattr(host, kind, 0) for kind in ("user", "nice", "system", "irq", "softirq", "steal"))
        return time.monotonic(), own.user + own.system, busy

    def read(self) -> dict[str, object]:
        found = self._gpu(self._uuid) if self._uuid else {}
        found["host_free_mb"] = psutil.virtual_memory().available >> 20
        with suppress(psutil.Error):  # a worker that has died says so itself
            if resident := self._process.memory_info().rss:
                found["host_memory_mb"] = round(resident / 2**20, 1)
            now = self._cpu_times()
            seconds, own, busy = (new - old for new, old in zip(now, self._times, strict=True))
            if seconds >= _SHORTEST_S:
                self._times, others = now, max(0, busy - own)
                self._load = {"own_cores": round(own / seconds, 2), "other_cores": round(others / seconds, 2)}
        return found | self._load

    def _gpu(self, uuid: str) -> dict[str, object]:
        found = telemetry.read(uuid)
        # An empty list leaves out the worker too, so NVML is hiding processes.
        if running := telemetry.processes(uuid):
            found["other_processes"] = len(running) - 1
            own = [megabytes for pid, megabytes in running if pid == self._gpu_pid]
            found["gpu_memory_mb"] = own[0] if len(own) == 1 and own[0] else None
        return found
