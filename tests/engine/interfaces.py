"""An engine's inputs, outputs and profiles in TensorRT's own words, to set against the manifest."""

import json
import re

import numpy as np

from tests.support import ROOT
from toolkit.engine import making, run
from toolkit.engine.build_worker import compile_plan
from toolkit.package.literals import output_names
from toolkit.runtime.backends.trt_library import import_library
from toolkit.runtime.gpu.cuda import Stream, probe


def _tensor(library, name, dtype, shape):
    return [name, np.dtype(library.module.nptype(dtype)).name, list(shape)]


def _compile_and_describe(job, progress):
    """With no GPU an engine cannot be loaded, so this asks the network and the config that were built."""
    library = import_library(job.library)
    polygraphy = library.polygraphy()
    build = polygraphy.engine_bytes_from_network

    def describing(parsed, loader, cache):
        builder, network, _ = parsed
        profiles, create = [], builder.create_optimization_profile

        class Builder:
            def __getattr__(self, name):
                return getattr(builder, name)

            def create_optimization_profile(self):
                profiles.append(create())
                return profiles[-1]

        config = loader(Builder(), network)
        assert config.num_optimization_profiles == len(profiles)
        tensors = [*map(network.get_input, range(network.num_inputs))]
        tensors += map(network.get_output, range(network.num_outputs))
        described = [_tensor(library, each.name, each.dtype, each.shape) for each in tensors]
        shapes = [list(map(list, profile.get_shape(tensors[0].name))) for profile in profiles]
        (job.onnx.parent / "interface.json").write_text(json.dumps([described, shapes]))
        return build(parsed, config, cache)

    polygraphy.engine_bytes_from_network = describing
    compile_plan(job, progress)


def _of_plan(package, record):
    library, stream = import_library(record.library), Stream()
    with stream:
        runtime = library.module.Runtime(library.logger)
        engine = runtime.deserialize_cuda_engine((package.folder / record.plan.file).read_bytes())
        names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        tensors = [_tensor(library, n, engine.get_tensor_dtype(n), engine.get_tensor_shape(n)) for n in names]
        count = engine.num_optimization_profiles
        shapes = [list(map(list, engine.get_tensor_profile_shape(names[0], index))) for index in range(count)]
        del engine, runtime
    stream.close()
    return tensors, shapes


def lost_transposes(plan):
    """RTX's plan holds its kernels' source. Where it loses a transpose, a value meets its own copy."""
    sources = re.findall(r"__global__ void [^\0]*?(__myl_\w+)([^\0]*)", plan.read_text("latin-1"))
    assert sources
    return [
        name
        for name, source in sources
        if set(map(frozenset, re.findall(r"(__v\d+) = (__v\d+);", source)))
        & set(map(frozenset, re.findall(r"\((__v\d+) , (__v\d+)\)", source)))
    ]


def build_and_check(package, batches, patch):
    """Builds the FP16 engine with a profile for each of `batches`."""
    if not probe()[0]:
        patch.setattr(making, "compile_plan", _compile_and_describe)
        patch.setenv("PYTHONPATH", str(ROOT))
    record, _ = run.build_engine(package.folder, "fp16", batches)
    if probe()[0]:
        tensors, shapes = _of_plan(package, record)
    else:
        tensors, shapes = json.loads((package.folder / "interface.json").read_text())
    manifest = package.manifest
    assert [name for name, *_ in tensors] == [
        "images",
        *output_names(manifest.head, manifest.gives_candidates),
    ]
    for (_, dtype, shape), spec in zip(tensors, (manifest.variants[0].input, *manifest.outputs), strict=True):
        assert (dtype, shape[1:]) == (spec.dtype, list(spec.shape))
        assert shape[0] == -1 or [shape[0]] == batches  # an engine of one size has no dynamic axis
    assert shapes == [[[size, *manifest.variants[0].input.shape]] * 3 for size in batches]
    assert [(each.min, each.opt, each.max) for each in record.profiles] == [(size,) * 3 for size in batches]
    assert record.library != "tensorrt-rtx" or not lost_transposes(package.folder / record.plan.file)
