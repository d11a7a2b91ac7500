import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

from tests.records.reports import DETR_DEFAULT
from tests.support import ROOT, scene, wtk
from toolkit.engine.profiles import plan_profiles
from toolkit.package.folder import describe, open_package
from toolkit.package.manifest import Engine, Gpu
from toolkit.records.reader import read_report
from toolkit.records.schema import Budgets
from toolkit.runtime.engines import BUILDER
from toolkit.triton.serving import _python_instances

tritonclient = pytest.importorskip("tritonclient")
# By its path, since tritonclient.grpc itself needs an older protobuf than ONNX has.
_spec = importlib.util.spec_from_file_location(
    "schema", Path(tritonclient.__path__[0], "grpc/model_config_pb2.py")
)
schema = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(schema)

TRT = "--backend", "trt"


def change(package, **fields):
    manifest = open_package(package).manifest.model_copy(update=fields)
    (package / "manifest.json").write_text(manifest.model_dump_json())


def change_engine(package, engine):
    (variant,) = open_package(package).manifest.variants
    change(package, variants=(variant.with_engines([engine]),))


def record_engine(package, batches=range(1, 9), library="tensorrt"):
    """The config depends on an engine's record alone, so its file need not be one."""
    (package / "model.fp16.engine").write_bytes(b"plan")
    engine = Engine(
        plan=describe(package / "model.fp16.engine"),
        **{
            "precision": "fp16",
            "mode": "tuned",
            "library": library,
            "version": "11.0",
            "gpu": None,
            "build_s": 1,
            "builder": BUILDER,
        },
        profiles=plan_profiles(list(batches)),
        batches=batches,
        onnx_sha256=open_package(package).manifest.variants[0].graphs["fp16"].sha256,
    )
    change_engine(package, engine)


def lend_report(package):
    """YOLOv5s on an H100, with a p99 budget of 5 ms."""
    report = json.loads((ROOT / "tests/records/yolov5s-h100.json").read_text())
    report["model"]["onnx_sha256"] = {
        k: graph.sha256 for k, graph in open_package(package).manifest.variants[0].graphs.items()
    }
    (package / "report.json").write_text(json.dumps(report))
    return next(row for row in report["rows"] if row.items() >= report["verdict"]["recommended"].items())


def triton(package, *options):
    return wtk("triton", package, "-o", package.parent / "repo", *options)


def config(package, *options):
    result = triton(package, *options)
    assert result.exit_code == 0, result.output
    text = (package.parent / "repo/my_package/config.pbtxt").read_text()
    return text_format.Parse(text, schema.ModelConfig())


def test_an_onnx_model_is_described_as_it_really_runs(package):
    made = config(package, "--backend", "ort", "--batch", "1-3")
    session = onnxruntime.InferenceSession(
        package.parent / "repo/my_package/1/model.onnx", providers=["CPUExecutionProvider"]
    )
    [source], batch = made.input, np.stack([scene(0).pixels] * 3)
    assert (made.name, made.platform, made.max_batch_size) == ("my_package", "onnxruntime_onnx", 3)
    assert (source.data_type, [3, *source.dims]) == (schema.TYPE_UINT8, list(batch.shape))
    arrays = session.run([output.name for output in made.output], {source.name: batch})
    assert [[3, *output.dims] for output in made.output] == [list(array.shape) for array in arrays]
    assert [(output.name, output.data_type) for output in made.output] == [("candidates", schema.TYPE_FP32)]
    assert [(each.batch_size, each.inputs["images"].dims) for each in made.model_warmup] == [
        (size, source.dims) for size in (1, 2, 3)
    ]
    assert made.HasField("dynamic_batching") and not made.HasField("optimization")


def test_an_engine_gets_every_profile_and_a_graph_for_each_size_with_a_context_of_its_own(package):
    record_engine(package, range(1, 13))
    made = config(package, *TRT, "--graphs")
    assert (made.platform, made.instance_group[0].profile) == ("tensorrt_plan", list("01234"))
    graphs = made.optimization.cuda.graph_spec
    assert made.optimization.cuda.graphs and [graph.batch_size for graph in graphs] == [1, 2]
    assert all(graph.input["images"].dim == made.input[0].dims for graph in graphs)
    assert (package.parent / "repo/my_package/1/model.plan").read_bytes() == b"plan"
    assert config(package, *TRT, "--batch", "1-3").instance_group[0].profile == list("012")
    assert made.parameters["execution_context_allocation_strategy"].string_value == "ON_PROFILE_CHANGE"
    record_engine(package)
    assert len(config(package, *TRT, "--graphs").optimization.cuda.graph_spec) == 8
    assert not config(package, *TRT).HasField("optimization")


def test_the_default_model_takes_an_rtx_engine_and_copies_only_what_that_needs(package):
    record_engine(package, (1, 2, 4), "tensorrt-rtx")
    made = config(package)
    options = json.loads(made.parameters["load"].string_value)
    assert (made.backend, options["backend"], options["max_batch"]) == ("python", "trt", 4)
    copied = {path.name for path in (package.parent / "repo/my_package/1/package").iterdir()}
    assert copied == {"manifest.json", "model.fp16.engine"}
    assert triton(package, "--backend", "wtk", "--batch", "8").exit_code == 2


@pytest.mark.parametrize(
    ("backend", "device", "count"), [("ort", "cuda", 1), ("wtk", "cpu", 1), ("wtk", "cuda", 3)]
)
def test_only_python_on_a_gpu_has_several_instances_unless_asked_for(package, backend, device, count):
    flags = "--backend", backend, "--device", device
    assert config(package, *flags).instance_group[0].count == count
    assert config(package, *flags, "--instances", 2).instance_group[0].count == 2


@pytest.mark.parametrize(("peaks", "count"), [(None, 3), (2.5, 2), (0.5, 1)])
def test_instances_keep_inside_the_reports_budget_for_memory(peaks, count):
    report = read_report(DETR_DEFAULT)
    peak_mb = next(row for row in report.measured if row.name == "trt fp16 tuned").gpu_memory.peak_mb
    settings = report.settings.model_copy(update={"budgets": Budgets(memory_mb=peaks and peaks * peak_mb)})
    assert _python_instances(report.model_copy(update={"settings": settings}), ("trt", "fp16")) == count


def test_a_gpu_that_is_named_is_the_only_one_that_serves(package):
    assert config(package, "--device", "cuda:1").instance_group[0].gpus == [1]
    assert config(package, "--device", "cuda").instance_group[0].gpus == []


def test_the_slowest_of_a_few_calls_is_not_called_a_p99(package):
    record_engine(package)
    lend_report(package)
    report = json.loads((package / "report.json").read_text())
    for times in (times for row in report["rows"] for times in row["batches"]):
        times.update(samples_ms=times["samples_ms"][:18], p99_interval_ms=None)
    (package / "report.json").write_text(json.dumps(report))
    assert "The slowest of 18 calls" in triton(package, *TRT).stdout


def test_the_onnx_file_tells_its_clients_what_the_config_does(package):
    stated = json.loads(config(package, "--backend", "ort").parameters["wtk"].string_value)
    for file in "model.fp32.onnx", "model.fp16.onnx":
        session = onnxruntime.InferenceSession(package / file, providers=["CPUExecutionProvider"])
        assert json.loads(session.get_modelmeta().custom_metadata_map["wtk"]) == stated
    assert (stated["labels"], stated["nms_iou"], stated["resize"]) == (
        ["red", "green", "blue"],
        0.45,
        "letterbox",
    )


def test_batching_fits_the_budget_by_what_was_measured(package):
    record_engine(package)
    tails = [times["p99_ms"] for times in lend_report(package)["batches"]]
    for options, budget in (((), 5), (("--p99", "1.3ms"), 1.3)):
        made = config(package, *TRT, *options)
        largest, delay_ms = made.max_batch_size, made.dynamic_batching.max_queue_delay_microseconds / 1000
        assert delay_ms > 0 and max(tails[:largest]) + delay_ms <= budget
        assert largest == 8 or tails[largest] > budget
    assert largest < 8 and triton(package, "--p99", "0.1ms").exit_code == 1


@pytest.mark.parametrize(
    ("engine", "words"),
    [({"library": "tensorrt-rtx"}, "Triton links TensorRT"), ({"batches": (1, 2, 4)}, "batch 3")],
)
def test_an_engine_that_triton_could_not_serve_is_refused(package, engine, words):
    record_engine(package, **engine)
    result = triton(package, *TRT)
    assert result.exit_code == 2 and words in result.stderr and not (package.parent / "repo").exists()


def test_neither_a_wrong_row_nor_another_gpus_timings_are_served(package):
    record_engine(package)
    lend_report(package)
    report = json.loads((package / "report.json").read_text())
    [engine] = open_package(package).manifest.engines("fp16")
    gpu = Gpu(**report["environment"]["gpu"] | {"name": "L4"})
    change_engine(package, engine.model_copy(update={"gpu": gpu}))
    result = triton(package)
    assert result.exit_code == 2 and "the engine is for L4" in result.stderr
    for row in report["rows"]:
        row["accuracy"]["matched"] = 0.1
    (package / "report.json").write_text(json.dumps(report))
    result = triton(package)
    assert result.exit_code == 1 and "is not correct" in result.stderr


def test_class_names_stay_text(echo_with_nms, tmp_path):
    package = shutil.copytree(echo_with_nms, tmp_path / "my package")
    names = ('say "hi" } \\', "two\nlines", "\u732b")
    change(package, labels=names)
    made = config(package, "--backend", "ort")
    assert json.loads(made.parameters["wtk"].string_value)["labels"] == list(names)
    file = package.parent / "repo/my_package" / made.output[2].label_filename
    assert file.read_text().splitlines() == [names[0], "two lines", names[2]]


@pytest.mark.parametrize("mine", ["config.pbtxt", "2/model.onnx"])
def test_a_users_edit_or_version_is_not_replaced(package, mine):
    config(package)
    path = package.parent / "repo/my_package" / mine
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert triton(package).exit_code == 2 and path.read_text() == "mine"
    shutil.rmtree(package.parent / "repo/my_package")
    assert triton(package).exit_code == 0
