"""From layers to modules."""

import json

import pytest

from tests.support import wtk, zoo
from toolkit.compare.gpu_time import gpu_time
from toolkit.runtime.backends.trt_profiler import LayerTime

OVERHEAD_MS = 0.05
BACKBONE = "/network/model/backbone"


def spent(*layers, nms_ms=0.0):
    engine_ms = sum(ms for ms, *_ in layers)
    profiled = [LayerTime(f"k{at}", ms + OVERHEAD_MS, tuple(nodes)) for at, (ms, *nodes) in enumerate(layers)]
    return gpu_time(profiled, engine_ms, engine_ms + nms_ms, 8, (640, 640))


def by_name(parts):
    return {each.name: pytest.approx(each.ms, abs=1e-4) for each in parts}


def test_the_profilers_cost_is_taken_off_and_the_shares_add_up():
    result = spent(
        (0.1, "/Cast", "/Div", "/Div_output_0/Cast/wtk7", f"{BACKBONE}/layer1/layer1.0/conv/Conv"),
        (0.4, f"{BACKBONE}/layer1/layer1.0/conv/Conv", f"{BACKBONE}/act/Relu"),
        *((0.1, f"{BACKBONE}/layer3/layer3.{at}/conv/Conv") for at in range(4)),
        (2.0, "/network/model/head/MatMul", "/decoder/Sigmoid"),
        (0.1, "/decoder/TopK"),
        (0.02,),
        nms_ms=0.2,
    )
    assert by_name(result.modules) == {
        "backbone.layer1": 0.4,
        "backbone.layer3": 0.4,
        "head": 2,
        "(copies that TensorRT adds)": 0.02,
    }
    assert by_name(result.steps) == {
        "threshold and NMS": 0.2,
        "input scaling": 0.1,
        "box decoding": 0.1,
    }
    assert sum(each.share for each in (*result.modules, *result.steps)) == pytest.approx(1, abs=1e-4)
    assert [each.modules for each in result.slowest_layers[:2]] == [("head",), ("backbone.layer1",)]


def test_an_onnx_files_nodes_are_told_from_wtks():
    result = spent(
        (0.1, "/tapped/Div"),
        (0.2, "/model.0/conv/Conv"),
        (0.3, "Conv_5", "Mul_7"),
        (0.1, "/tapped/decoder/Exp"),
    )
    assert by_name(result.modules) == {"model.0.conv": 0.2, "(Conv outside any module)": 0.3}
    assert by_name(result.steps) == {"input scaling": 0.1, "box decoding": 0.1}


@pytest.mark.gpu
@pytest.mark.tensorrt
@pytest.mark.parametrize("model", ["Yolov8", "OnlyDynamoCan"])
def test_a_real_engines_shares_add_up_to_its_measured_time(tmp_path, scenes, model):
    flags = "--size", 96, "--images", scenes, "--batch", 2, "--backends", "trt", "--precision", "fp16"
    result = wtk("compare", zoo(model), "-o", tmp_path, *flags, "--modes", "tuned", "--quick", "--json")
    (row,) = json.loads(result.stdout)["rows"]
    assert not row["notes"]
    (profiled,) = row["gpu_time"]
    total_ms = sum(each["ms"] for each in (*profiled["modules"], *profiled["steps"]))
    assert total_ms == pytest.approx(row["batches"][0]["device_p50_ms"], rel=1e-3)
    assert "moments" in [each["name"] for each in profiled["modules"]]
    assert "The slowest layers" in (tmp_path / "report.html").read_text()
