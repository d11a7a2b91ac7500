"""Where the GPU's time goes: from TensorRT's layers to the model's own modules."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from toolkit.package.literals import Size
from toolkit.records.schema import GpuTime, Layer, Share
from toolkit.runtime.backends.trt_profiler import LayerTime

_INPUT, _DECODING, _NMS = "input scaling", "box decoding", "threshold and NMS"
_UNNAMED = ("(copies that TensorRT adds)",)
_HEAVY = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Attention", "GridSample")
_SPLIT_ABOVE, _MOST_MODULES = 0.15, 32
_SLOWEST = 10
_ADAPTERS = ["model"], ["network"]  # the names under which wtk's adapters hold a family's model

Module = tuple[str, ...]  # the parts of its dotted name


def gpu_time(
    layers: Sequence[LayerTime], engine_ms: float, total_ms: float, batch: int, size: Size | None
) -> GpuTime:
    """`engine_ms` is the engine alone, and `total_ms` that with wtk's kernels, both without the profiler."""
    times = _without_overhead(np.array([each.ms for each in layers]), min(engine_ms, total_ms))
    modules, steps = defaultdict[Module, float](float), defaultdict[str, float](float)
    steps[_NMS], owners = total_ms - float(times.sum()), _owners(layers)
    for own, ms in zip(owners, times.tolist(), strict=True):
        for owner in own:
            if isinstance(owner, str):
                steps[owner] += ms / len(own)
            else:
                modules[owner] += ms / len(own)
    groups = _grouped(modules, total_ms)

    def name_of(owner: Module | str) -> str:
        if isinstance(owner, str):
            return owner
        return _dotted(max((each for each in groups if owner[: len(each)] == each), key=len))

    def figures(ms: float) -> dict[str, float]:
        return {"ms": round(ms, 6), "share": round(ms / total_ms, 6)}

    def shares(parts: Mapping[str, float]) -> tuple[Share, ...]:
        return tuple(Share(name=name, **figures(ms)) for name, ms in parts.items() if ms > 1e-9)

    slowest = (
        Layer(
            name=_short(layers[at]),
            modules=tuple(dict.fromkeys(map(name_of, owners[at]))),
            **figures(float(times[at])),
        )
        for at in np.argsort(-times, kind="stable")[:_SLOWEST]
    )
    return GpuTime(
        batch=batch,
        size=size,
        total_ms=total_ms,
        profiled_ms=round(sum(each.ms for each in layers), 4),
        modules=shares({_dotted(path): ms for path, ms in groups.items()}),
        steps=shares(dict(sorted(steps.items(), key=lambda item: -item[1]))),
        slowest_layers=tuple(slowest),
    )


def _without_overhead(times: np.ndarray, total_ms: float) -> np.ndarray:
    """The profiler adds about the same to each layer. Scaling alone would overrate the many small ones."""
    low, high = 0.0, float(times.max())
    for _ in range(40):
        overhead = (low + high) / 2
        left = np.maximum(times - overhead, times / 10)
        low, high = (overhead, high) if left.sum() > total_ms else (low, overhead)
    return left * total_ms / left.sum()


def _operator(node: str) -> str:
    operator = re.sub(r"^node_|_output_\d+$|_\d+$", "", node.rpartition("/")[2])
    return "Cast" if operator.isdecimal() else operator  # wtk's, of a value that has only a number


def _owners(layers: Sequence[LayerTime]) -> list[list[Module | str]]:
    """For each layer. A fused one's time goes to its convolutions and matrix products, if it has any."""
    # What wtk's passes add is named after the value that it works on.
    names = [[re.sub(r"^network/|(/\w+)?/wtk\d+.*$", "", node) for node in each.nodes] for each in layers]
    uses = Counter(node for nodes in names for node in nodes)
    is_spliced = any(node.startswith("/tapped/") for node in uses)

    def main(nodes: list[str]) -> list[str]:
        heavy = [each for each in nodes if _operator(each) in _HEAVY]
        scaling = [each for each in nodes if _scopes(each, is_spliced) == _INPUT]
        # The layer that scales the input also pads its channels, in the name of the convolution that follows.
        return scaling if heavy and scaling and all(uses[each] > 1 for each in heavy) else heavy or nodes

    chosen = list(map(main, names))
    return [[_owner(node, _scopes(node, is_spliced)) for node in nodes] or [_UNNAMED] for nodes in chosen]


def _scopes(node: str, is_spliced: bool) -> list[str] | str:
    """The modules that a node lies in, or else the step of wtk's."""
    scopes = node.split("/")[1:-1] if node.startswith("/") else []
    is_wtks = scopes[:1] == ["tapped"] if is_spliced else node.startswith("/") and scopes[:1] != ["network"]
    if is_wtks:
        return _DECODING if "decoder" in scopes[:2] else _INPUT
    return scopes if is_spliced else scopes[2 if scopes[1:2] in _ADAPTERS else 1 :]


def _owner(node: str, scopes: list[str] | str) -> Module | str:
    if isinstance(scopes, str):
        return scopes
    parts, last = list[str](), ""
    for scope in scopes:
        # The exporter repeats a container's name in its children's, as in layer3/layer3.0.
        parts += (scope.removeprefix(f"{last}.") if last else scope).split(".")
        last = scope
    return tuple(parts) or (f"({_operator(node)} outside any module)",)


def _grouped(modules: Mapping[Module, float], total_ms: float) -> dict[Module, float]:
    """In the order in which they run. The largest is split into its children for as long as it is large."""
    depths = dict.fromkeys(modules, 1)

    def groups(depths: Mapping[Module, int]) -> dict[Module, float]:
        sums = defaultdict[Module, float](float)
        for path, ms in modules.items():
            sums[path[: depths[path]]] += ms
        return sums

    while True:
        large = {name: ms for name, ms in groups(depths).items() if ms > _SPLIT_ABOVE * total_ms}
        for name in sorted(large, key=large.__getitem__, reverse=True):
            deeper = {
                path: depth + (path[:depth] == name and len(path) > depth) for path, depth in depths.items()
            }
            if deeper != depths and (len(groups(deeper)) <= _MOST_MODULES or len(name) == 1):
                depths = deeper
                break
        else:
            return groups(depths)


def _dotted(path: Module) -> str:
    return ".".join(path)


def _short(layer: LayerTime) -> str:
    """Its main node. TensorRT-RTX's own names say little."""
    heavy = [node for node in layer.nodes if _operator(node) in _HEAVY] or layer.nodes or [layer.name]
    return heavy[0].removeprefix("/network")[-100:] + f" and {len(layer.nodes) - 1} more" * (
        len(layer.nodes) > 1
    )
