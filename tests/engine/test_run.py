"""Real engines. TensorRT-RTX builds them with no GPU."""

import json
import shutil

import onnx
import pytest

import toolkit
from tests.engine.interfaces import build_and_check
from tests.support import TINY, export_model, python, wtk
from toolkit.engine.run import build_engine
from toolkit.package.folder import open_package
from toolkit.system.files import sha256

pytestmark = pytest.mark.tensorrt


@pytest.fixture(scope="module")
def built_once(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("built") / "tiny")
    build_engine(folder, "fp16", [1, 2])
    return folder


@pytest.fixture
def built(built_once, tmp_path):
    return shutil.copytree(built_once, tmp_path / "my package")


def test_the_engine_is_a_bare_plan_and_the_manifest_describes_it(built):
    engine = open_package(built).manifest.variants[0].engine("fp16")
    assert (built / "model.fp16.engine").read_bytes()[1:4] == b"trt"  # the plan's own magic
    assert engine.onnx_sha256 == sha256(built / "model.fp16.onnx")
    assert [(profile.min, profile.max) for profile in engine.profiles] == [(1, 1), (2, 2)]
    assert engine.library.startswith("tensorrt") and engine.version[0].isdigit()
    assert engine.checked == (engine.gpu is not None)


def test_an_up_to_date_engine_is_not_built_again_even_after_the_same_export(built, scenes):
    before = (built / "model.fp16.engine").stat().st_mtime_ns
    export_model(TINY, built, scenes)
    result = wtk("build-engine", built)
    assert "is up to date" in result.stdout
    assert (built / "model.fp16.engine").stat().st_mtime_ns == before


def test_other_sizes_are_planned_printed_and_built(built):
    result = wtk("build-engine", built, "--batch", "1-9", "--json")
    assert "5 profiles, each optimized for its largest size: 1, 2, 3-4, 5-8, 9" in result.stderr
    (engine,) = json.loads(result.stdout)["engines"]
    assert engine["built"] and engine["batches"] == list(range(1, 10))


def truncate(folder):
    path = folder / "model.fp16.engine"
    path.write_bytes(path.read_bytes()[:1000])


def change_release(folder):
    path = folder / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["variants"][0]["engines"][0]["version"] = "1.0.0"
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("spoil", "name"),
    [
        (truncate, "is truncated"),
        (lambda folder: export_model(TINY, folder, iou=0.6), "is stale"),
        (change_release, "was built by another TensorRT version"),
    ],
)
def test_a_bad_engine_is_named_with_the_command_that_mends_it(built, spoil, name):
    spoil(built)
    command = f"wtk build-engine '{built}' --batch 1-2 --precision fp16"
    with pytest.raises(toolkit.BadInput, match=f"{name}") as caught:
        toolkit.load(built, "trt")
    assert str(caught.value).endswith(command)
    result = wtk("build-engine", built)
    assert f"{name}" in result.stderr and "Built" in result.stdout


def graph(path, operator, batch="n"):
    text = f"""<ir_version: 9, opset_import: ["": 18, "acme": 1]>
        g (float[{batch}, 3, 8, 8] x) => (float[{batch}, 3, 8, 8] y) {{ y = {operator}(x) }}"""
    model = onnx.parser.parse_model(text)
    model.graph.node[0].name = "the_culprit"
    onnx.save(model, path)
    return path


def test_a_failed_parse_names_the_node_and_the_operator(tmp_path):
    result = wtk("build-engine", graph(tmp_path / "net.onnx", "acme.Frobnicate"))
    assert result.exit_code == 1
    assert "node 'the_culprit' (operator Frobnicate)" in result.stderr
    assert not list(tmp_path.rglob("*.engine"))


def test_an_onnx_file_gets_a_package_beside_it(tmp_path):
    path = graph(tmp_path / "net.onnx", "Relu")
    assert wtk("build-engine", path, "--batch", "2").exit_code == 0
    assert (tmp_path / "net.wtk" / "model.fp32.engine").stat().st_size > 0
    assert "up to date" in wtk("build-engine", path, "--batch", "2").stdout


def test_an_onnx_file_is_adopted_without_torch(tiny, tmp_path):
    code = f"""
import sys
from pathlib import Path
sys.modules["torch"] = None
from toolkit.export.from_onnx import adopt
print(*adopt(Path({str(tiny / "model.fp32.onnx")!r}), Path({str(tmp_path / "own")!r})).manifest.precisions)
"""
    out, err = python("-c", code).communicate()
    assert out.strip() == "fp32", err


def test_an_onnx_file_with_a_fixed_batch_is_refused(tmp_path):
    result = wtk("build-engine", graph(tmp_path / "net.onnx", "Relu", batch=1))
    assert result.exit_code == 2 and "dynamic batch axis" in result.stderr


def test_someone_elses_engine_is_not_overwritten(package):
    (package / "model.fp16.engine").write_text("mine")
    assert wtk("build-engine", package).exit_code == 2
    assert (package / "model.fp16.engine").read_text() == "mine"


def test_profiles_planned_for_traffic_are_explained_and_kept(built, tmp_path):
    (tmp_path / "calls.csv").write_text("size,count\n1,1\n2,97\n3,2\n")
    planned = wtk("build-engine", built, "--traffic", tmp_path / "calls.csv", "--max-profiles", 2)
    assert "Built" in planned.stdout and "2: 97.0% of the calls" in planned.stdout
    for options in ((), ("--traffic", tmp_path / "calls.csv")):
        assert "is up to date" in wtk("build-engine", built, *options).stdout
    (built / "model.fp16.engine").unlink()
    assert "2 profiles, each optimized for its largest size: 2, 1-3" in wtk("build-engine", built).stdout


def test_tensorrt_sees_the_manifests_tensors_and_a_profile_for_each_size(package, monkeypatch):
    build_and_check(open_package(package), [1, 3], monkeypatch)
