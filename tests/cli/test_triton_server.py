"""`wtk triton --backend wtk`, in a real Triton."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import toolkit
from tests.runtime.media import jpeg
from tests.support import ROOT, TALL, WIDE, blocks, patchwork, shaped_scene, wtk
from toolkit.runtime.detections import box_iou

sys.path.insert(0, str(ROOT / "scripts"))
from benchmarks.triton_server import serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")]
triton = pytest.importorskip("tritonclient.http")


def write(package, repository, *flags, device="cpu"):
    usual = "--backend", "wtk", "--device", device, "--name", "detr"
    return wtk("triton", package, "-o", repository, *usual, *flags)


@pytest.fixture(scope="module")
def server(two_sizes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    package = shutil.copytree(two_sizes, folder / "package")
    assert write(package, folder / "repository").exit_code == 0
    shutil.rmtree(package)  # the repository must hold all that it needs
    with serving(folder / "repository", folder / "log") as (address, _):
        yield address
    assert "Traceback" not in (folder / "log").read_text()
    assert write(two_sizes, folder / "repository").exit_code == 0  # having been served is no edit


def ask(address, content, threshold=None):
    arrays = {"image": (np.frombuffer(content, np.uint8)[None], "UINT8")}
    if threshold is not None:
        arrays["threshold"] = np.float32([[threshold]]), "FP32"
    inputs = [
        triton.InferInput(name, a.shape, kind).set_data_from_numpy(a) for name, (a, kind) in arrays.items()
    ]
    with triton.InferenceServerClient(address) as client:
        try:
            answer = client.infer("detr", inputs)
        except triton.InferenceServerException as error:
            return str(error)
    return toolkit.Detections(*(answer.as_numpy(name)[0] for name in ("boxes", "scores", "labels")))


def test_concurrent_requests_get_what_load_gives_and_a_bad_one_fails_alone(server, two_sizes):
    files = [jpeg(shaped_scene(seed, TALL if seed % 3 else WIDE)) for seed in range(48)]
    bad = {5: b"not an image", 20: files[20][:700], 33: b""}
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda at: ask(server, bad.get(at, files[at])), range(len(files))))
    with toolkit.load(two_sizes, device="cpu") as detector:
        expected = detector(files)
    for at, (found, want) in enumerate(zip(answers, expected, strict=True)):
        if at in bad:
            assert re.search("cannot be read as an image|Send one image", found)
            continue
        assert len(want) == 2 and found.labels.tolist() == want.labels.tolist()
        np.testing.assert_allclose(found.boxes, want.boxes, atol=1e-2)
        np.testing.assert_allclose(found.scores, want.scores, atol=1e-4)
    with triton.InferenceServerClient(server) as client:
        (statistics,) = client.get_inference_statistics("detr")["model_stats"]
        names = json.loads(client.get_model_config("detr")["parameters"]["wtk"]["string_value"])["labels"]
    assert max(each["batch_size"] for each in statistics["batch_stats"]) > 1 and names == [
        "red",
        "green",
        "blue",
    ]


def test_a_request_has_its_own_threshold_and_may_find_nothing(server):
    file = jpeg(shaped_scene(0, WIDE))
    assert len(ask(server, file, 0.82)) == 1 and ask(server, file, 1).boxes.shape == (0, 4)
    assert "threshold is 2" in ask(server, file, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_large_picture_is_served_in_tiles(device, tiny, with_engines, tmp_path):
    package = with_engines(tiny, ["fp32", "fp16"], [1, 2, 4]) if device == "cuda" else tiny
    assert "tiles of 96x96" in write(package, tmp_path / "repository", "--tile", 96, device=device).stdout
    with serving(tmp_path / "repository", tmp_path / "log") as (address, _):
        found = ask(address, jpeg(patchwork(0).pixels))
    assert len(found) == 15 and box_iou(patchwork(0).boxes, found.boxes).max(1).min() > 0.8


def test_the_manuals_client_runs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(jpeg(shaped_scene(0, WIDE)))
    _, program = blocks("docs/serving.md")
    exec(program.replace("localhost:8000", server), names := {})
    assert names["boxes"].shape == (2, 4)


def test_masks_keypoints_and_rotated_boxes_are_returned(task_package, tmp_path):
    fields, file = {"seg": "masks", "pose": "keypoints", "obb": "rotated"}, jpeg(shaped_scene(0, (96, 104)))
    for task in fields:
        flags = "--backend", "wtk", "--device", "cpu", "--name", task
        assert wtk("triton", task_package(task), "-o", tmp_path / "repository", *flags).exit_code == 0
    content = np.frombuffer(file, np.uint8)[None]
    image = triton.InferInput("image", content.shape, "UINT8").set_data_from_numpy(content)
    one = triton.InferInput("threshold", (1, 1), "FP32").set_data_from_numpy(np.float32([[1]]))
    with (
        serving(tmp_path / "repository", tmp_path / "log") as (address, _),
        triton.InferenceServerClient(address) as client,
    ):
        for task, name in fields.items():
            with toolkit.load(task_package(task), device="cpu", max_batch=1) as detector:
                wanted = np.asarray(getattr(detector(file)[0], name))
            got = client.infer(task, [image]).as_numpy(name)[0]
            assert len(got) == 2 and got.any() and got.dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted, atol=1e-2)
            assert client.infer(task, [image, one]).as_numpy(name).shape == (1, 0, *got.shape[1:])
            few = client.infer(task, [image], outputs=[triton.InferRequestedOutput("scores")])
            assert [each["name"] for each in few.get_response()["outputs"]] == ["scores"]
