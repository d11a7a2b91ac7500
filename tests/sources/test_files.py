"""One detector, saved in each of the forms that people have."""

import json
import zipfile

import numpy as np
import onnx
import pytest
import torch

import toolkit
from tests.support import ROOT, SIZE, TINY, assert_finds, export_model, scene, wtk
from tests.zoo import BatchOfOne, FreezesWhenTraced, Looping, Yolov8
from toolkit.export.passes import graphs

NAMES = {0: "rot", 1: "grün", 2: "blau"}
EXAMPLE = torch.rand(2, 3, SIZE, SIZE)


def assert_works(model, folder, scenes, backends=("ort", "torch"), **recipe):
    package = export_model(model, folder / "out", scenes, **recipe)
    for backend in backends:
        with toolkit.load(package.folder, backend, device="cpu", max_batch=4) as detector:
            for seed, found in enumerate(detector([scene(seed).pixels for seed in range(4)])):
                assert_finds(found, scene(seed))
    return package.manifest


def save_trace(model, path, example=EXAMPLE[:1], **metadata):
    traced = torch.jit.trace(model.eval(), example, check_trace=False)
    traced.save(path, _extra_files={"config.txt": json.dumps(metadata)})
    return path


def test_classic_yolov5_torchscript_with_a_tuple_and_its_metadata(tmp_path, scenes):
    from tiny import Yolov5

    class Classic(Yolov5):
        def forward(self, pixels):
            return super().forward(pixels), (pixels[:, :, ::8, ::8], pixels[:, :, ::16, ::16])

    path = save_trace(
        Classic(), tmp_path / "v5.torchscript", shape=[1, 3, SIZE, SIZE], stride=32, names=NAMES
    )
    manifest = assert_works(path, tmp_path, scenes, size=None)
    assert (manifest.head, manifest.variants[0].canvas.height, manifest.labels) == (
        "yolov5",
        SIZE,
        ("rot", "grün", "blau"),
    )


def test_older_rt_detr_files_give_all_scores_and_boxes_from_0_to_1(tmp_path, scenes):
    class Older(Yolov8):
        def forward(self, pixels):
            boxes, scores = self.find(pixels)
            best = scores.amax(2, keepdim=True)
            rival = (best.transpose(1, 2) * (scores @ scores.transpose(1, 2) > 0)).amax(2, keepdim=True)
            return torch.cat([boxes / SIZE, scores * (best >= rival)], 2)

    path = save_trace(
        Older(), tmp_path / "old.torchscript", imgsz=[SIZE, SIZE], description="Ultralytics rtdetr-l"
    )
    package = export_model(path, tmp_path / "out", scenes, ["fp32"], size=None)
    (found,) = toolkit.load(package.folder, device="cpu", max_batch=1)([scene(3).pixels])
    assert_finds(found.take([list(found.labels).index(label) for label in set(found.labels)]), scene(3))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_trace_in_half_precision_on_cuda_is_mended(tmp_path, scenes, freeze):
    class Casting(Yolov8):
        def forward(self, pixels):
            return super().forward(pixels.half() * torch.ones(1, 3, 1, 1).half())

    traced = torch.jit.trace(Casting().half().eval(), EXAMPLE.half(), check_trace=False)
    (torch.jit.freeze(traced) if freeze else traced).save(tmp_path / "cpu.pt")
    # The same file as a GPU would have written it.
    with zipfile.ZipFile(tmp_path / "cpu.pt") as source, zipfile.ZipFile(tmp_path / "cuda.pt", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b'device("cpu")', b'device("cuda:0")')
            target.writestr(name, content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    assert b'device("cuda:0")' in (tmp_path / "cuda.pt").read_bytes()
    assert_works(tmp_path / "cuda.pt", tmp_path, scenes)


@pytest.mark.parametrize("model", [Looping, FreezesWhenTraced, BatchOfOne])
def test_a_trace_that_froze_its_batch_is_explained(tmp_path, scenes, model):
    with pytest.raises(toolkit.CheckFailed, match=r"at batch 2.*frozen batch size.*file.py:factory"):
        export_model(save_trace(model(), tmp_path / "frozen.pt"), tmp_path / "out", scenes)


def test_an_exported_program_brings_its_size(tmp_path, scenes):
    program = torch.export.export(
        Yolov8().eval(), (EXAMPLE,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    torch.export.save(program, tmp_path / "model.pt2")
    assert assert_works(tmp_path / "model.pt2", tmp_path, scenes, size=None).sizes == ((SIZE, SIZE),)
    torch.export.save(torch.export.export(Yolov8().eval(), (EXAMPLE,)), tmp_path / "static.pt2")
    with pytest.raises(toolkit.BadInput, match=r"frozen at 2.*dynamic_shapes"):
        export_model(tmp_path / "static.pt2", tmp_path / "static")


def test_a_factory_in_an_importable_module(tmp_path, scenes, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    assert assert_works("models.tiny:yolov5", tmp_path, scenes).head == "yolov5"


def test_a_pickled_module_needs_trust_and_its_ema_twin_is_preferred(tmp_path, scenes):
    blind = Yolov8()
    torch.nn.init.zeros_(blind.colour.weight)
    torch.save({"model": blind, "ema": Yolov8().half(), "epoch": 3}, tmp_path / "last.pt")
    with pytest.raises(toolkit.BadInput, match=r"tiny.Yolov8.*--trust-pickle"):
        export_model(tmp_path / "last.pt", tmp_path / "out")
    assert_works(tmp_path / "last.pt", tmp_path, scenes, trust_pickle=True)


@pytest.mark.parametrize(("dynamic", "opset"), [(True, 20), (False, 12)])
def test_an_onnx_file_gets_decoding_and_a_dynamic_batch_but_no_torch_rows(tmp_path, scenes, dynamic, opset):
    class Viewing(Yolov8):
        def forward(self, pixels):
            return super().forward(pixels).reshape(pixels.shape[0], 7, -1)

    path, axes = tmp_path / "net.onnx", {"x": {0: "n"}} if dynamic else None
    torch.onnx.export(
        Viewing(),
        (EXAMPLE[:1],),
        path,
        dynamo=False,
        opset_version=opset,
        input_names=["x"],
        dynamic_axes=axes,
    )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": repr(NAMES)})
    onnx.save(model, path)
    assert assert_works(path, tmp_path, scenes, ["ort"], size=None).labels[1] == "grün"
    result = wtk(
        "compare", tmp_path / "out", "--device", "cpu", "--batch", 1, "--quick", "--images", scenes, "--json"
    )
    rows = {(row["backend"], row["precision"]): row for row in json.loads(result.stdout)["rows"]}
    assert "no PyTorch model" in rows["torch", "fp32"]["reason"]
    assert rows["ort", "fp32"]["accuracy"]["matched"] == 1


def test_an_onnx_file_with_numbered_outputs_goes_in_raw(tmp_path):
    class TwoOutputs(torch.nn.Conv2d):
        def forward(self, pixels):
            features = super().forward(pixels)
            return features.mean((2, 3)), features.amax(1)

    model, path = TwoOutputs(3, 5, 8, stride=8), tmp_path / "net.onnx"
    torch.onnx.export(model, (EXAMPLE[:1],), path, dynamo=False)
    numbers = [output.name for output in onnx.load(path).graph.output]
    assert all(map(str.isdigit, numbers))
    package = export_model(path, tmp_path / "out", head="raw")
    with toolkit.load(package.folder, "ort", device="cpu", max_batch=2) as detector:
        found = detector(list(EXAMPLE.numpy()))
    for number, expected in zip(numbers, model(EXAMPLE), strict=True):
        got = np.stack([outputs[f"output_{number}"] for outputs in found])
        np.testing.assert_allclose(got, expected.detach(), atol=1e-4)


def test_weights_beyond_onnxs_limit_go_beside_the_graph(tmp_path, scenes, monkeypatch):
    monkeypatch.setattr(graphs, "_INLINE_BYTES", 1000)
    manifest = assert_works(TINY, tmp_path, scenes)
    data = tmp_path / "out" / manifest.variants[0].graphs["fp32"].data.file
    assert data.name == "model.fp32.onnx.data"
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(toolkit.BadInput, match=r"onnx.data has changed"):
        toolkit.load(tmp_path / "out", device="cpu")
