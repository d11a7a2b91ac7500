"""Memory over a run, from the readings of `Sensors`."""


def memory_mb(readings):
    """The host's and the GPU's, at each reading."""
    # In a container, NVML may tell only the whole device's.
    on_gpu = "gpu_memory_mb" if readings[-1].get("gpu_memory_mb") else "gpu_used_mb"
    keys = {"host": "host_memory_mb", "GPU": on_gpu}
    return {name: [each[key] for each in readings] for name, key in keys.items()}


def growth_mb(before, after):
    return {name: last - first for name, (first, last) in memory_mb([before, after]).items()}
