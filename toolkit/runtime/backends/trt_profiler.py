"""The time of each layer of an engine, and the ONNX nodes that it stands for."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_RUNS = 7


@dataclass(frozen=True)
class LayerTime:
    name: str
    ms: float  # with the profiler's own cost
    nodes: tuple[str, ...]


def profile_layers(trt: Any, engine: Any, context: Any, run: Callable[[], None]) -> list[LayerTime]:
    """`run` enqueues the context and waits. The context keeps the profiler, so it must run no more."""
    times = defaultdict[str, list[float]](list)

    class Profiler(trt.IProfiler):
        def report_layer_time(self, name: str, ms: float) -> None:
            times[name].append(ms)

    context.profiler = Profiler()
    for _ in range(_RUNS):
        run()
    inspector = engine.create_engine_inspector()
    inspector.execution_context = context
    layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))["Layers"]
    notes = {each["Name"]: each.get("Metadata", "") for each in layers if isinstance(each, dict)}
    return [
        LayerTime(name, statistics.median(each) * len(each) / _RUNS, _nodes(notes.get(name, "")))
        for name, each in times.items()
    ]


def _nodes(metadata: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\[]|$)", metadata)))
