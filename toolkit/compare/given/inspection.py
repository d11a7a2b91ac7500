"""Looking into each engine before any time goes to the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.compare.given.loading import (
    deserialize,
    library_for,
    looks_like_a_plan,
    not_an_engine,
    read_plan,
)
from toolkit.compare.given.ports import GivenEngine, Port, refuse_unfed_inputs
from toolkit.errors import printable
from toolkit.package.literals import Device
from toolkit.runtime.choice import lacks
from toolkit.runtime.gpu import cuda
from toolkit.sources.bad_downloads import refuse_impostor
from toolkit.system.files import sha256
from toolkit.system.progress import Progress
from toolkit.system.subprocesses import run_worker


def inspect_engines(
    paths: Sequence[Path], device: Device, progress: Progress, patience_s: float
) -> list[GivenEngine]:
    engines, seen = [], Counter[str]()
    for path in dict.fromkeys(paths):
        refuse_impostor(path)
        seen[path.name] += 1
        name = printable(path.name) + f" ({seen[path.name]})" * (seen[path.name] > 1)
        engines.append(_from_file(path, name, can_load=not lacks("trt", device)))
    if lacks("trt", device) or not engines:
        return engines
    return run_worker(_with_ports, engines, progress, patience_s)


def _from_file(path: Path, name: str, can_load: bool) -> GivenEngine:
    header, plan = read_plan(path)
    if not (can_load or looks_like_a_plan(plan)):
        raise not_an_engine(path)
    options, names = header.get("args"), header.get("names")
    is_int8 = isinstance(options, dict) and (
        options.get("int8") is True or options.get("quantize") in (8, "int8", "w8a8")
    )
    labels = tuple(map(str, names.values())) if isinstance(names, dict) else ()
    return GivenEngine(path, name, sha256(path), "int8" if is_int8 else "fp16", labels)


def _with_ports(engines: Sequence[GivenEngine], progress: Progress) -> list[GivenEngine]:
    cuda.primary_context(cuda.FIRST_GPU)
    described = []
    for given in engines:
        progress(f"reading {given.name}")
        _, plan = read_plan(given.path)
        library = library_for(plan)
        _runtime, engine = deserialize(given.path, plan, library)
        ports = [
            _port(library.module, engine, engine.get_tensor_name(at)) for at in range(engine.num_io_tensors)
        ]
        del engine  # before its runtime
        inputs = tuple(each for each in ports if each.profiles)
        described.append(
            replace(given, inputs=inputs, outputs=tuple(each for each in ports if not each.profiles))
        )
        refuse_unfed_inputs(described[-1])
    return described


def _port(trt: Any, engine: Any, name: str) -> Port:
    is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
    profiles = [
        engine.get_tensor_profile_shape(name, at) for at in range(engine.num_optimization_profiles * is_input)
    ]
    return Port(
        name,
        np.dtype(trt.nptype(engine.get_tensor_dtype(name))).name,
        tuple(engine.get_tensor_shape(name)),
        tuple((tuple(least), tuple(optimum), tuple(most)) for least, optimum, most in profiles),
    )
