"""INT8, from export to the verdict. ONNX Runtime runs it on the CPU."""

import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from PIL import Image

import toolkit
from tests.support import SIZE, assert_finds, export_model, onnx_of, save_scenes, scene, wtk, zoo
from toolkit.export.int8.calibration import split_images
from toolkit.export.int8.guard import judge, most_harmful
from toolkit.export.run import export
from toolkit.images.finding import find_images
from toolkit.package.folder import open_package
from toolkit.package.origins import located
from toolkit.runtime.backends import trt_library
from toolkit.runtime.choice import select
from toolkit.sources.onnx_reading import own_quantization


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("many"), 30)


def run_export(model, folder, images, precision="fp32,fp16,int8", *more):
    result = wtk(
        "export", model, "-o", folder, "--size", SIZE, "--images", images, "--precision", precision, *more
    )
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture(scope="module")
def layered(tmp_path_factory, images):
    folder = tmp_path_factory.mktemp("int8")
    return export_model(zoo("Layered"), folder, images, ["fp32", "fp16", "int8"])


def scales(path):
    """For each node that reads a dequantized value: its operator, and the scale of each such input."""
    graph = onnx.load(path).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    found = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    assert all(
        weights[node.input[2]].dtype == np.int8 and not weights[node.input[2]].any()
        for node in found.values()
    )
    return {
        node.name: (node.op_type, [weights[found[name].input[1]] for name in node.input if name in found])
        for node in graph.node
        if found.keys() & set(node.input)
    }


def test_quantizers_lie_where_tensorrt_fuses_them(layered):
    onnx.checker.check_model(onnx_of(layered, "int8"), full_check=True)
    placed = scales(onnx_of(layered, "int8"))
    convolutions = [name for name, (kind, _) in placed.items() if kind == "Conv"]
    assert [name.split("/")[2] for name in convolutions] == [
        *(f"layers.{at}" for at in range(1, 8)),
        "merge",
        "colour",
    ]
    for name in convolutions:
        source, weights = placed[name][1]
        assert source.shape == () and weights.ndim == 1 and source.dtype == weights.dtype == np.float16
    (skip,) = [each for kind, each in placed.values() if kind == "Add"]
    # The skip also reaches the Concat through a MaxPool, so it has the sum's scale, twice its own.
    assert skip == placed["/network/merge/Conv"][1][:1] and skip[0] > 1.9 * placed[convolutions[0]][1][0]


def test_the_manifest_records_the_calibration_and_the_graph_finds_the_objects(layered, images):
    manifest, split = open_package(layered.folder).manifest, split_images(images)
    found = manifest.calibration
    assert (manifest.format, found.method, found.returned) == (3, "percentile 99.999", ())
    assert (found.images, found.held_out, found.sha256) == (20, 10, split.sha256)
    assert (
        not set(split.calibrating) & set(split.held_out) and manifest.variants[0].graphs["int8"].matched == 1
    )
    with toolkit.load(layered.folder, precision="int8", device="cpu", max_batch=3) as detector:
        assert (detector.backend, detector.precision) == ("ort", "int8")
        for seed, each in enumerate(detector([scene(seed).pixels for seed in range(40, 45)]), 40):
            assert_finds(each, scene(seed))


def test_the_guard_finds_the_one_fragile_layer(tmp_path, images):
    status, said = run_export(zoo("fragile"), tmp_path / "out", images, "int8")
    manifest = open_package(tmp_path / "out").manifest
    assert status == 0 and manifest.calibration.returned == ("/network/layers.3/Conv",)
    assert "8 of 11 convolutions are in INT8" in said and "back to FP16: /network/layers.3/Conv" in said
    assert "only 30 different images" in said and "unlikely to pay" in said
    assert (
        list(manifest.variants[0].graphs) == ["fp32", "int8"]
        and manifest.variants[0].graphs["int8"].matched == 1
    )
    assert "/network/layers.3/Conv" not in scales(tmp_path / "out/model.int8.onnx")


def test_if_nothing_holds_it_exits_1_and_keeps_the_other_precisions(tmp_path, images):
    status, said = run_export(zoo("Hopeless"), tmp_path / "out", images)
    before = open_package(tmp_path / "out")
    assert status == 1 and "whichever layers go back" in said and "has only fp32 and fp16" in said
    assert not (tmp_path / "out/model.int8.onnx").exists()
    status, said = run_export(zoo("Hopeless"), tmp_path / "out", images, "int8")
    assert status == 1 and "stays as it was" in said and open_package(tmp_path / "out") == before


def test_a_comparison_of_the_same_model_never_replaces_its_calibration(layered, scenes, tmp_path):
    folder = shutil.copytree(layered.folder, tmp_path / "copy")
    for precisions, images in (["int8"], None), (["fp16", "int8"], scenes), ([], scenes):
        assert (
            export(located(layered.manifest), folder, precisions, images, reuse=True).manifest
            == layered.manifest
        )


def test_weights_alone_in_int8_are_a_float_model_and_other_widths_are_refused(layered, tmp_path):
    model = ir.load(onnx_of(layered, "int8"))
    weights = [
        node for node in model.graph if node.op_type == "DequantizeLinear" and node.inputs[0].const_value
    ]
    stored = weights[0].inputs[0]
    stored.const_value = ir.tensor(np.zeros(stored.shape, ir.DataType.INT4.numpy()), name=stored.name)
    with pytest.raises(toolkit.BadInput, match="quantized to INT4"):
        own_quantization(model, tmp_path)
    for node in [node for node in model.graph if node.op_type == "QuantizeLinear"]:
        node.successors()[0].outputs[0].replace_all_uses_with(node.inputs[0])
    assert own_quantization(model, tmp_path) is None


def test_images_without_objects_check_nothing(tmp_path):
    (tmp_path / "grey").mkdir()
    for shade in range(4):
        Image.new("RGB", (SIZE, SIZE), (100 + shade,) * 3).save(tmp_path / f"grey/{shade}.png")
    status, said = run_export(
        zoo("Layered"), tmp_path / "out", tmp_path / "grey", "fp32,int8", "--head", "yolov8"
    )
    assert status == 1 and "INT8 cannot be checked" in said


def test_copies_count_once_and_copies_of_the_bundled_photographs_not_at_all(images, tmp_path):
    for number, path in enumerate([*find_images(images) * 2, *find_images(None)]):
        shutil.copy(path, tmp_path / f"{number}{path.suffix}")
    assert split_images(tmp_path).sha256 == split_images(images).sha256
    with pytest.raises(toolkit.BadInput, match="your own images"):
        split_images(sorted(tmp_path.glob("*.jpg")))


def test_scores_that_all_fall_a_little_fail_though_every_box_matches():
    found = toolkit.Detections(scene(0).boxes, np.float32([0.9, 0.8]), np.int32([0, 1]))
    trial = judge([found], [toolkit.Detections(found.boxes, found.scores - 0.06, found.labels)])
    assert (
        trial.agreement.matched == 1 and not trial.holds("yolov8") and judge([found], [found]).holds("yolov8")
    )


def test_few_trials_find_the_worst_layers_and_none_is_left_out():
    layers, trials = tuple(map(str, range(64))), []

    def harm(group):
        trials.append(group)
        return sum({"41": 50, "7": 20}.get(name, 0.01) for name in group)

    suspects = most_harmful(layers, harm)
    assert (next(suspects), next(suspects)) == (("41",), ("7",)) and len(trials) == 22
    assert sorted(["41", "7", *(name for group in suspects for name in group)]) == sorted(layers)


@pytest.mark.parametrize(
    ("ranking", "backend", "precision", "device", "chosen"),
    [
        ([], None, None, "cuda", ("ort", "fp16")),
        ([], None, None, "cpu", ("ort", "fp32")),
        ([], "torch", None, "cuda", ("torch", "fp16")),
        ([], None, "int8", "cuda", ("trt", "int8")),
        ([("trt", "int8"), ("trt", "fp16")], None, None, "cuda", ("trt", "int8")),
        ([("trt", "fp16"), ("trt", "int8")], None, None, "cuda", ("trt", "fp16")),
        ([], "ort", "int8", "cuda", None),
        ([], "torch", "int8", "cpu", None),
    ],
)
def test_int8_runs_only_if_asked_for_or_ranked_first(layered, ranking, backend, precision, device, chosen):
    arguments = layered.manifest, ranking, backend, precision, device, lambda _: True
    if chosen:
        assert select(*arguments) == chosen
    else:
        with pytest.raises(toolkit.BadInput, match="INT8 runs in trt on a GPU, and in ort on the CPU"):
            select(*arguments)


@pytest.mark.tensorrt
def test_an_older_tensorrt_rtx_says_that_it_builds_no_int8(layered, tmp_path):
    if trt_library.import_library(trt_library.installed()[0]).builds_int8_convolutions:
        pytest.skip("this TensorRT builds them")
    result = wtk("build-engine", shutil.copytree(layered.folder, tmp_path / "copy"), "--precision", "int8")
    assert (
        result.exit_code == 3
        and "builds no INT8 convolutions" in result.stderr
        and "Myelin" not in result.stderr
    )


def test_compare_and_triton_take_it(layered, images, tmp_path):
    folder = shutil.copytree(layered.folder, tmp_path / "copy")
    flags = (
        "--images",
        images,
        "--device",
        "cpu",
        "--batch",
        1,
        "--quick",
        "--modes",
        "tuned",
        "--precision",
        "int8",
    )
    result = wtk("compare", folder, *flags)
    report = json.loads((folder / "report.json").read_text())
    assert result.exit_code == 0 and "calibrated on 20 of these images" in " ".join(result.stderr.split())
    assert {row["backend"]: row["status"] for row in report["rows"]} == {
        "torch": "skipped",
        "ort": "ok",
        "trt": "skipped",
    }
    assert report["settings"]["floors"]["int8"] == 0.9
    with toolkit.load(folder, device="cpu", max_batch=1) as detector:
        assert detector.precision == "int8"
    assert (
        wtk("triton", folder, "-o", tmp_path / "repository", "--backend", "ort", "--name", "net").exit_code
        == 0
    )
    assert (tmp_path / "repository/net/1/model.onnx").read_bytes() == onnx_of(layered, "int8").read_bytes()


@pytest.fixture(scope="module", params=[True, False], ids=["weights as floats", "weights as integers"])
def quantized(request, tmp_path_factory):
    """By ONNX Runtime's own quantizer."""
    import torch

    from tests.zoo import Layered

    folder = tmp_path_factory.mktemp("qdq")
    pixels = [scene(seed).pixels.transpose(2, 0, 1)[None] / np.float32(255) for seed in range(6)]
    torch.onnx.export(
        Layered().eval(),
        torch.from_numpy(pixels[0]),
        folder / "net.onnx",
        input_names=["x"],
        dynamo=False,
        dynamic_axes={"x": {0: "batch"}},
    )
    feeds = iter({"x": each} for each in pixels)
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    options = {"ActivationSymmetric": True, "AddQDQPairToWeight": request.param, "QuantizeBias": False}
    layers = [f"/layers.{at}/Conv" for at in range(8)]
    quantization.quantize_static(
        folder / "net.onnx",
        folder / "qdq.onnx",
        reader,
        per_channel=True,
        nodes_to_quantize=layers,
        extra_options=options,
    )
    return folder / "qdq.onnx"


def test_a_quantized_file_keeps_its_quantizers(quantized, images, tmp_path):
    result = wtk("export", quantized, "-o", tmp_path / "out", "--images", images)
    package = open_package(tmp_path / "out")
    assert "8 of 11 convolutions are in INT8, by the model's own" in " ".join(result.output.split())
    assert (
        list(package.manifest.variants[0].graphs) == ["int8"]
        and package.manifest.variants[0].graphs["int8"].matched == 1
    )
    before, after = (
        {str(each) for _, found in scales(path).values() for each in found}
        for path in (quantized, onnx_of(package, "int8"))
    )
    inside = [
        found
        for kind, found in scales(onnx_of(package, "int8")).values()
        if kind == "Conv" and len(found) == 2
    ]
    assert before == after and len(inside) == 8
    with toolkit.load(package.folder, device="cpu", max_batch=3) as detector:
        assert detector.precision == "int8"
        assert_finds(detector([scene(seed).pixels for seed in range(3)])[2], scene(2))
    status, said = run_export(quantized, tmp_path / "out", images, "fp16")
    assert status == 2 and "is INT8 already" in said
