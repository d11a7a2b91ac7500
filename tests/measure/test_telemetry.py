"""NVML as its manual describes it on a MIG slice. No real slice has run this."""

from types import SimpleNamespace

import pynvml

from toolkit.measure import telemetry


def test_a_slice_is_found_by_its_own_name_and_has_its_own_memory_and_the_cards_clock(monkeypatch):
    def only(answers):
        def answer(key, *_):
            if key not in answers:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return answers[key]

        return answer

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": only({"MIG-1": "slice"}),
        "nvmlDeviceIsMigDeviceHandle": only({"slice": 1}),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": only({"slice": "card"}),
        "nvmlDeviceGetClockInfo": only({"card": 1980}),
        "nvmlDeviceGetMemoryInfo": only({"slice": SimpleNamespace(used=700 << 20)}),
        "nvmlDeviceGetComputeRunningProcesses": only({"slice": []}),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    assert telemetry.read("GPU-1", "clock_mhz", "gpu_used_mb") == {"clock_mhz": 1980, "gpu_used_mb": 700}
    watch = telemetry.MemoryWatch("GPU-1", 200)
    watch.look()
    assert watch.peak().peak_mb == 500
