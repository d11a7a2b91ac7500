"""`--engine`. On the CPU, ONNX Runtime runs the file that an engine would be built from."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.export.layouts import SIDE
from tests.export.onnx_files import Wrapped, flat_rows, save
from tests.support import TINY, assert_finds, onnx_of, scene, wtk, zoo
from tests.zoo import Loud
from toolkit.compare.given.loading import read_plan
from toolkit.compare.given.ports import GivenEngine, Port, refuse_other_model, runs_for
from toolkit.compare.given.translation import Translation, source_for
from toolkit.errors import BadInput
from toolkit.package.folder import open_package
from toolkit.runtime.backends import trt_library
from toolkit.runtime.detections import Detections
from toolkit.runtime.nms import Final, finish, rule_in


def ports_of(session):
    def port(each):
        shape = tuple(side if isinstance(side, int) else -1 for side in each.shape)
        kind = each.type.removeprefix("tensor(").removesuffix(")")
        return Port(each.name, "float32" if kind == "float" else kind, shape)

    return tuple(map(port, session.get_inputs())), tuple(map(port, session.get_outputs()))


def through(path, manifest, images):
    session = onnxruntime.InferenceSession(path)
    engine = GivenEngine(path, path.name, "", "fp16", (), *ports_of(session))
    translation = Translation(engine, manifest, manifest.variants[0], source_for(manifest), "cpu")
    translation.warm(len(images))
    feed = translation.feed(torch.from_numpy(images))
    arrays = session.run(None, {name: each.numpy() for name, each in feed.items()})
    outputs = {port.name: torch.from_numpy(each) for port, each in zip(engine.outputs, arrays, strict=True)}
    thresholds = [0.5] * len(images)
    results = translation.results([[each.numpy() for each in translation.decode(outputs, feed)]], thresholds)
    final = results if isinstance(results, Final) else finish(results, rule_in(manifest), thresholds)
    return [Detections(*(each[at, :n] for each in final.arrays[:3])) for at, n in enumerate(final.counts)]


FILES = {
    "network": lambda path: save(Wrapped(), path),
    "half": lambda path: save(Wrapped(undo=lambda x: x.float()), path, dtype=torch.float16),
    "bytes": lambda path: save(
        Wrapped(undo=lambda x: x.float().permute(0, 3, 1, 2) / 255), path, (1, SIDE, SIDE, 3), torch.uint8
    ),
    "nms": lambda path: save(Wrapped(flat_rows), path),
}


@pytest.mark.parametrize("form", [*FILES, "wtk's own"])
def test_an_engine_is_fed_and_decoded_as_its_model_is(tiny, tmp_path, form):
    package = open_package(tiny)
    path = FILES[form](tmp_path / "net.onnx") if form in FILES else onnx_of(package, "fp32")
    images = np.stack([scene(seed).pixels for seed in (7, 8)])
    for seed, found in zip((7, 8), through(path, package.manifest, images), strict=True):
        assert_finds(found, scene(seed))


def test_outputs_of_another_model_are_refused(tiny, tmp_path):
    path = save(Wrapped(lambda boxes, scores: scores.repeat(1, 1, 5) + 0.01), tmp_path / "net.onnx")
    with pytest.raises(BadInput, match=r"and the model output \[-1, 7, 432\]"):
        through(path, open_package(tiny).manifest, scene(0).pixels[None])


def test_an_engine_for_another_input_size_names_that(tiny):
    shape = (1, 3, 128, 160)
    engine = GivenEngine(Path("a"), "a", "", "fp16", inputs=(Port("x", "float32", shape, ((shape,) * 3,)),))
    with pytest.raises(BadInput, match="--size 128x160"):
        refuse_other_model(engine, open_package(tiny).manifest)


@pytest.mark.parametrize(
    ("count", "runs"),
    [(1, [(1, 1)]), (2, [(0, 4)]), (5, [(0, 5)]), (7, [(0, 6), (1, 1)]), (12, [(0, 6)] * 2)],
)
def test_a_batch_outside_the_profiles_is_padded_or_split(count, runs):
    assert runs_for(count, {0: range(4, 7), 1: range(1, 2)}) == runs


def with_header(plan, **header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(4, "little") + text + plan


def test_ultralytics_header_is_read(tmp_path):
    (tmp_path / "a.engine").write_bytes(with_header(b"ftrt...", batch=4))
    assert read_plan(tmp_path / "a.engine") == ({"batch": 4}, b"ftrt...")


def test_an_engine_in_place_of_the_model_is_pointed_to_its_flag(tmp_path):
    (tmp_path / "a.engine").write_bytes(b"ftrt...")
    result = wtk("compare", tmp_path / "a.engine", "-o", tmp_path / "out", "--device", "cpu")
    assert result.exit_code == 2 and "wtk compare MODEL --engine" in " ".join(result.stderr.split())


def test_without_a_gpu_the_engine_is_skipped_and_the_status_says_so(package, scenes, tmp_path):
    (engine := tmp_path / "a.engine").write_bytes(with_header(b"ftrt...", names=dict(enumerate("abc"))))
    flags = "--images", scenes, "--device", "cpu", "--quick", "--batch", 1, "--backends", "ort", "--json"
    result = wtk("compare", package, "--engine", engine, "--modes", "tuned", *flags)
    row = json.loads(result.stdout)["rows"][-1]
    assert (result.exit_code, row["engine"], row["status"]) == (3, "a.engine", "skipped")
    for content, complaint in (b"hello", "not a TensorRT"), (with_header(b"ftrt", names={0: "a"}), "1 class"):
        engine.write_bytes(content)
        result = wtk("compare", package, "--engine", engine, *flags)
        assert result.exit_code == 2 and complaint in " ".join(result.stderr.split())


def convert(onnx, *flags):
    """Starts Polygraphy's command line."""
    is_rtx = trt_library.choose() == "tensorrt-rtx"
    command = [sys.executable, "-c", "import sys, polygraphy.tools as t; sys.exit(t.main())", "convert", onnx]
    command += ["-o", onnx.with_suffix(".engine"), "--strongly-typed", *["--use-gpu"] * is_rtx, *flags]
    return subprocess.Popen(command, env={**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": str(int(is_rtx))})


def profile(least, most):
    shapes = zip(("min", "opt", "max"), (least, most, most), strict=True)
    return [word for name, n in shapes for word in (f"--trt-{name}-shapes", f"images:[{n},3,{SIDE},{SIDE}]")]


@pytest.mark.gpu
@pytest.mark.tensorrt
def test_polygraphys_engines_are_measured_and_an_overflow_is_caught(tmp_path, scenes):
    builds = [
        convert(save(Loud(), tmp_path / "profiles.onnx"), *profile(1, 1), *profile(3, 4)),
        convert(save(Loud(), tmp_path / "static.onnx", dynamic=False)),
        convert(save(Loud(torch.float16), tmp_path / "half.onnx"), *profile(1, 2)),
    ]
    assert [each.wait() for each in builds] == [0] * 3
    static = tmp_path / "static.engine"
    static.write_bytes(with_header(static.read_bytes(), names=dict(enumerate(Loud.names))))
    engines = [
        word for name in ("profiles", "static", "half") for word in ("--engine", tmp_path / f"{name}.engine")
    ]
    flags = (
        "--images",
        scenes,
        "--batch",
        "1,2",
        "--backends",
        "trt",
        "--precision",
        "fp16",
        "--modes",
        "tuned",
    )
    result = wtk("compare", zoo("Loud"), "-o", tmp_path / "out", *engines, *flags, "--quick", "--json")
    report = json.loads(result.stdout)
    own, profiles, static, half = report["rows"]
    assert result.exit_code == 0 and report["model"]["canvas"]["height"] == SIDE
    for row in own, profiles, static:
        assert row["accuracy"]["matched"] == 1 and not row["non_finite"] and row["cold"]["ready_s"] > 0
        assert all(times["first_calls_ms"] and times["device_p50_ms"] for times in row["batches"])
    assert "takes batch 1,3-4" in profiles["notes"][0] and "takes batch 1," in static["notes"][0]
    assert half["accuracy"]["matched"] < 0.5 and half["non_finite"] == 1
    (finding,) = (each for each in report["findings"] if each["kind"] == "engine")
    assert "half.engine" in finding["title"] and "FP16 likely overflows" in finding["cause"]

    cut = tmp_path / "cut.engine"
    cut.write_bytes((tmp_path / "half.engine").read_bytes()[:2000])
    result = wtk("compare", TINY, "-o", tmp_path / "other", "--engine", cut)
    assert result.exit_code == 2 and "cannot be loaded by tensorrt" in " ".join(result.stderr.split())
