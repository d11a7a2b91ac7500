import json

import numpy as np
import onnx
import pytest
import torch
from torchvision.ops import batched_nms

import toolkit
from tests import zoo as models
from tests.support import SIZE, TINY, assert_finds, export_model, onnx_of, scene, zoo
from toolkit.package.folder import open_package
from toolkit.runtime.backends.ort_session import cpu_session


def load(folder, backend="ort", **options):
    return toolkit.load(folder, backend, device="cpu", max_batch=4, **options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_graph_has_the_documented_interface_and_finds_things_at_any_size(tiny, precision):
    path = tiny / f"model.{precision}.onnx"
    onnx.checker.check_model(path, full_check=True)
    session, slots = cpu_session(path), (SIZE // 8) ** 2 * 3
    assert [(port.name, port.type, port.shape) for port in session.get_inputs() + session.get_outputs()] == [
        ("images", "tensor(uint8)", ["batch", SIZE, SIZE, 3]),
        ("candidates", "tensor(float)", ["batch", slots, 6]),
    ]
    for size in (1, 7):
        outputs = session.run(None, {"images": np.stack([scene(seed).pixels for seed in range(size)])})
        for seed, rows in enumerate(map(torch.from_numpy, outputs[0])):
            kept = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45)].numpy()
            assert_finds(
                toolkit.Detections(kept[:, :4], kept[:, 4], kept[:, 5])[kept[:, 4] > 0.5], scene(seed)
            )


def test_fp16_converts_the_layers_and_leaves_decoding_in_fp32(tiny):
    model = onnx.shape_inference.infer_shapes(onnx.load(tiny / "model.fp16.onnx"))
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    halved = {
        node.op_type for node in model.graph.node if types.get(node.output[0]) == onnx.TensorProto.FLOAT16
    }
    assert "Conv" in halved
    assert halved <= {"Cast", "Conv", "Clip", "AveragePool"}


@pytest.mark.parametrize(
    ("model", "given", "head", "suppressed"),
    [
        (TINY.replace("yolov8", "yolov5"), None, "yolov5", True),
        (zoo("PerClass"), None, "boxes", True),
        (zoo("Packed"), None, "boxes", True),
        (zoo("Triple"), None, "boxes", True),
        (zoo("LabelsFirst"), None, "boxes", True),
        (zoo("NoBackground"), None, "detr-sigmoid", False),
    ],
)
def test_each_head_decodes_to_the_true_boxes(tmp_path, scenes, model, given, head, suppressed):
    package = export_model(model, tmp_path, scenes, head=given)
    assert package.manifest.head == head
    (found,) = load(tmp_path)([scene(4).pixels])
    best = np.unique(found.labels, return_index=True)[1]
    assert_finds(found.take(best), scene(4))
    assert (len(found) == 2) == suppressed


def test_a_wrong_head_is_refused_with_the_shapes(tmp_path):
    with pytest.raises(toolkit.BadInput, match=r"output \[batch, 5\].*--head raw"):
        export_model(zoo("classifier"), tmp_path)
    with pytest.raises(toolkit.BadInput, match="--head yolov8"):
        export_model(TINY, tmp_path, head="yolov5")
    with pytest.raises(toolkit.BadInput, match="--head detr-sigmoid"):
        export_model(zoo("NoBackground"), tmp_path, head="detr")
    with pytest.raises(toolkit.BadInput, match=r"over 1.*sigmoid"):
        export_model(zoo("NoSigmoid"), tmp_path)


def test_a_raw_head_keeps_the_models_own_input_and_output(tmp_path):
    export_model(zoo("classifier"), tmp_path, head="raw", mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    torch.manual_seed(0)
    pixels = (scene(0).pixels / 255 - (0.5, 0.4, 0.3)) / (0.2, 0.3, 0.4)
    pixels = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    expected = models.classifier()(torch.from_numpy(pixels)).detach().numpy()
    (direct,) = cpu_session(tmp_path / "model.fp32.onnx").run(None, {"images": pixels})
    np.testing.assert_allclose(direct, expected, atol=1e-4)
    for given in (scene(0).pixels, pixels[0]):
        np.testing.assert_allclose(load(tmp_path)([given])[0]["output"], expected[0], atol=1e-4)


def test_mean_and_std_are_applied_in_the_graph(tmp_path, scenes):
    # Halving the contrast and lifting blue leaves the grey ground blue, and no square clear of it.
    export_model(TINY, tmp_path, scenes, ["fp32"], mean=(0, 0, -0.9), std=(2, 2, 2))
    found = load(tmp_path)([scene(2).pixels])[0]
    assert 2 in scene(2).labels and 2 not in found.labels


def test_masks_and_positions_are_folded_away(tmp_path, scenes):
    package = export_model(zoo("Masked"), tmp_path, scenes)
    operators = {node.op_type for node in onnx.load(onnx_of(package, "fp32")).graph.node}
    assert not operators & {"CumSum", "Sin", "IsNaN", "ConstantOfShape", "Shape", "Where"}
    assert package.manifest.variants[0].graphs["fp32"].matched == 1
    assert package.manifest.variants[0].canvas.resize == "stretch"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("Looping", r"a Python loop over a tensor is unrolled at zoo.py:\d+"),
        ("FreezesWhenTraced", r"int\(\) freezes a size at zoo.py:\d+"),
        ("Chunked", "would give 8 results for a batch of 1024"),
        ("BatchOfOne", r"gives shape \[1, .* at batch 2.*frozen"),
        ("Mixing", "image 1 of a batch of 2 another result.*mixes the images"),
    ],
)
def test_a_broken_batch_axis_is_refused_with_its_cause_and_nothing_is_written(tmp_path, scenes, model, cause):
    with pytest.raises(toolkit.CheckFailed, match=cause):
        export_model(zoo(model), tmp_path / "out", scenes)
    assert not (tmp_path / "out").exists()


def test_a_batch_that_tracing_freezes_is_mended_by_the_other_exporter(tmp_path, scenes):
    package = export_model(zoo("OnlyDynamoCan"), tmp_path, scenes)
    assert package.manifest.variants[0].torch.file == "model.pt2"
    for backend in ("ort", "torch"):
        for seed, found in enumerate(load(tmp_path, backend)([scene(seed).pixels for seed in range(4)])):
            assert_finds(found, scene(seed))


def test_a_model_that_finds_nothing_is_not_verified(tmp_path, scenes, caplog):
    package = export_model(zoo("Blind"), tmp_path, scenes)
    assert [graph.matched for graph in package.manifest.variants[0].graphs.values()] == [None, None]
    assert "not verified" in caplog.text


def test_a_failed_export_leaves_the_earlier_package_as_it_was(package, scenes):
    before = {path.name: path.read_bytes() for path in package.iterdir()}
    with pytest.raises(toolkit.CheckFailed):
        export_model(zoo("Mixing"), package, scenes)
    assert {path.name: path.read_bytes() for path in package.iterdir()} == before


def test_exporting_again_removes_only_wtks_own_leftovers(package, scenes):
    (package / "notes.txt").write_text("mine")
    export_model(TINY, package, scenes, ["fp32"])
    assert (package / "notes.txt").read_text() == "mine"
    assert not (package / "model.fp16.onnx").exists()
    with pytest.raises(toolkit.BadInput, match="no fp16 graph"):
        load(package, precision="fp16")


@pytest.mark.parametrize("name", ["model.fp32.onnx", "manifest.json", "reference.npz"])
def test_a_file_that_wtk_did_not_make_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(toolkit.BadInput, match="wtk did not"):
        export_model(TINY, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir() if path.stat().st_size] == [
        (name, '{"mine": true}')
    ]


def test_a_damaged_or_newer_package_is_refused(package):
    graph = package / "model.fp32.onnx"
    graph.write_bytes(graph.read_bytes()[:100])
    with pytest.raises(toolkit.BadInput, match=r"truncated \(100 of.*wtk export"):
        load(package)
    manifest = json.loads((package / "manifest.json").read_text())
    for change, complaint in [
        ({"format": 99}, "Upgrade wtk"),
        (
            {"variants": [manifest["variants"][0] | {"torch": {"file": "../x"}}]},
            "damaged: variants.0.torch.file",
        ),
    ]:
        (package / "manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(toolkit.BadInput, match=complaint):
            open_package(package)
