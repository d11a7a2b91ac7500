"""Every command on a package with several input sizes."""

import json
import shutil

import pytest

from tests.support import SIZES, wtk
from toolkit.analysis.assessment import assess, open_report
from toolkit.package.folder import open_package
from toolkit.runtime.gpu.cuda import probe


@pytest.fixture
def folder(two_sizes, tmp_path):
    return shutil.copytree(two_sizes, tmp_path / "two")


@pytest.fixture(scope="module")
def compared(two_sizes, shaped_scenes, tmp_path_factory):
    folder = shutil.copytree(two_sizes, tmp_path_factory.mktemp("compared") / "two")
    flags = "--quick --batch 1-3 --backends ort --precision fp32 --device cpu"
    result = wtk("compare", folder, "--images", shaped_scenes, *flags.split())
    assert result.exit_code == 0, result.output
    return folder, result


def test_compare_times_each_size_and_their_mix(compared):
    folder, _ = compared
    report = open_report(folder)
    assert report.format == 3 and report.model.sizes == SIZES and report.inputs.size_mix == (4, 2)
    assert "--size 96x160,160x96" in report.command and len(report.measured) == 2
    tuned = report.measured[1]
    assert tuple(each.size for each in tuned.sizes) == SIZES
    assert (tuned.accuracy.matched, tuned.accuracy.paired) == (1, 12)
    for text in wtk("report", folder, "--format", "md").stdout, (folder / "report.html").read_text():
        assert "Each input size" in text and "67%" in text and "160x96" in text


def test_plain_mode_runs_at_the_busiest_input_size_and_the_outer_batch_sizes(compared):
    plain = open_report(compared[0]).measured[0]
    assert (plain.partial, plain.only_size, plain.sizes, plain.first_start) == (True, SIZES[0], (), None)
    assert [times.batch for times in plain.batches] == [1, 3]
    assert (plain.accuracy.matched, plain.accuracy.paired) == (1, 8)
    assert "ort fp32 plain*" in compared[1].stdout
    assert "only at batch 1,3 and the input size 96x160" in (compared[0] / "report.html").read_text()


def test_a_stall_at_a_further_size_is_a_finding(compared):
    report = open_report(compared[0])
    tuned = report.measured[1]
    wide, tall = tuned.sizes
    slow = tall.batches[1].model_copy(update={"first_calls_ms": (9000, 1, 1)})
    sizes = wide, tall.model_copy(update={"batches": (tall.batches[0], slow, tall.batches[2])})
    stalled = assess(report.model_copy(update={"rows": (tuned.model_copy(update={"sizes": sizes}),)}))
    (finding,) = (each for each in stalled.findings if each.kind == "stall")
    assert "call 1 at batch 2 of 160x96 took 9,000 ms" in finding.evidence[0]


def test_triton_gets_a_model_for_each_size(compared, tmp_path):
    import onnxruntime

    result = wtk("triton", compared[0], "-o", tmp_path, "--backend", "ort", "--json")
    assert json.loads(result.stdout)["further_sizes"][0]["model"] == str(tmp_path / "two-160x96")
    for name, size in zip(["two", "two-160x96"], SIZES, strict=True):
        session = onnxruntime.InferenceSession(
            tmp_path / name / "1/model.onnx", providers=["CPUExecutionProvider"]
        )
        assert session.get_inputs()[0].shape == ["batch", *size, 3]
        config = (tmp_path / name / "config.pbtxt").read_text()
        assert f"dims: [{size[0]}, {size[1]}, 3]" in config and r"\"two-160x96\": [160, 96]" in config


def test_a_profile_must_name_the_packages_sizes(folder, tmp_path):
    (profile := tmp_path / "profile.yaml").write_text("size: [96x160, 64x64]")
    result = wtk("compare", folder, "--profile", profile, "--device", "cpu")
    assert result.exit_code == 2 and "is for 96x160,160x96" in result.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_soak_pipeline_and_detect_run(folder, shaped_scenes, device):
    row = "--backend", "ort", "--device", device, "--json"
    soaked = wtk(
        "soak", folder, "--images", shaped_scenes, "--duration", "1s", "--idle", "0.1s", "--batch", "2", *row
    )
    assert json.loads(soaked.stdout)["complete"]
    swept = wtk(
        "pipeline", folder, "--images", shaped_scenes, "--quick", "--workers", "1", "--batch", "2", *row
    )
    assert json.loads(swept.stdout)["complete"]
    assert wtk("detect", folder, shaped_scenes, "-o", folder / "found.json", *row[:-1]).exit_code == 0
    assert len(json.loads((folder / "found.json").read_text())) == 12


@pytest.mark.slow
@pytest.mark.tensorrt
def test_build_engine_builds_every_size_once(folder):
    for is_built in True, False:
        engines = json.loads(wtk("build-engine", folder, "--batch", "1", "--json").stdout)["engines"]
        assert [each["plan"]["file"] for each in engines] == ["model.fp16.engine", "model.160x96.fp16.engine"]
        assert [each["built"] for each in engines] == [is_built] * 2
    assert [each.engine("fp16").checked for each in open_package(folder).manifest.variants] == [
        bool(probe()[0])
    ] * 2


@pytest.mark.gpu
def test_compare_runs_plain_and_tuned_engines_at_each_size(folder, shaped_scenes):
    flags = "--quick --batch 2-3 --backends trt --precision fp16"
    result = wtk("compare", folder, "--images", shaped_scenes, *flags.split())
    assert result.exit_code == 0, result.output
    report = open_report(folder)
    assert [(row.mode, row.accuracy.matched) for row in report.measured] == [("plain", 1), ("tuned", 1)]
    assert all(times.device_p50_ms for each in report.measured[1].sizes for times in each.batches)
