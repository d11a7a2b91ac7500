import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.support import SIZE, assert_finds, python, scene, wtk
from toolkit.package.manifest import Gpu
from toolkit.runtime.backends.ort import OrtSessionBackend
from toolkit.runtime.gpu import cuda


@pytest.fixture(scope="module", params=["ort", "torch"])
def detector(request, tiny):
    with toolkit.load(tiny, request.param, device="cpu", max_batch=3) as loaded:
        yield loaded


def test_a_long_list_is_split_and_keeps_its_order(detector):
    results = detector(scene(seed).pixels for seed in range(8))
    assert len(results) == 8
    for seed, found in enumerate(results):
        assert_finds(found, scene(seed))
    assert (found.boxes.dtype, found.scores.dtype, found.labels.dtype) == (np.float32, np.float32, np.int32)
    assert detector.labels == ("red", "green", "blue")


def test_paths_pil_images_and_arrays_give_the_same(detector, scenes):
    path = scenes / "2.png"
    for found in detector([path, str(path), Image.open(path), scene(2).pixels]):
        assert_finds(found, scene(2))


def test_one_image_or_a_stack_is_taken_as_a_list(detector, scenes):
    pixels = scene(1).pixels
    assert [
        len(detector(given)) for given in (pixels, str(scenes / "1.png"), np.stack([pixels] * 4), [])
    ] == [1, 1, 4, 0]


def test_boxes_come_back_in_the_pixels_of_a_letterboxed_image(detector):
    pixels = np.full((200, 384, 3), 114, np.uint8)
    pixels[40:140, 200:300] = (0, 255, 0)
    (found,) = detector([pixels])
    np.testing.assert_allclose(found.boxes, [[200, 40, 300, 140]], atol=6)


def test_results_belong_to_the_caller(detector):
    (found,) = detector([scene(0).pixels])
    detector([scene(1).pixels])
    assert_finds(found, scene(0))
    assert all(array.flags.owndata and array.flags.writeable for array in vars(found).values())


def test_threads_get_their_own_answers(detector):
    with ThreadPoolExecutor(4) as pool:
        for seed, (found,) in enumerate(pool.map(lambda seed: detector([scene(seed).pixels]), range(24))):
            assert_finds(found, scene(seed))


@pytest.mark.parametrize(
    ("image", "complaint"),
    [
        (np.zeros((8, 8, 3), np.float32), "uint8 RGB"),
        (np.zeros((3, 8, 8), np.uint8), r"\[height, width, 3\]"),
        ("absent.jpg", "absent.jpg does not exist"),
        (7, "Unsupported image type: int"),
    ],
)
def test_a_bad_image_is_explained(detector, image, complaint):
    with pytest.raises(toolkit.BadInput, match=complaint):
        detector([image])


def test_a_closed_detector_says_so(tiny):
    with toolkit.load(tiny, device="cpu", max_batch=1) as detector:
        assert (detector.backend, detector.precision) == ("ort", "fp32")
    detector.close()
    with pytest.raises(toolkit.BadInput, match="closed"):
        detector([scene(0).pixels])


@pytest.mark.parametrize(
    "arguments",
    [
        {"backend": "tensorrt"},
        {"precision": "int8"},
        {"device": "gpu"},
        {"device": "cuda:-1"},
        {"max_batch": 0},
    ],
)
def test_bad_arguments_are_refused(tiny, arguments):
    with pytest.raises(toolkit.BadInput, match=next(iter(arguments))):
        toolkit.load(tiny, **arguments)


@pytest.mark.no_gpu
def test_the_cpu_is_never_a_silent_fallback(tiny, caplog):
    with pytest.raises(toolkit.Unavailable, match="needs a GPU"):
        toolkit.load(tiny, "ort", device="cuda")
    toolkit.load(tiny, max_batch=1).close()
    assert "Running on the CPU" in caplog.text


def test_a_moved_package_runs_without_torch_or_the_export_libraries(package, scenes, tmp_path):
    moved = shutil.move(package, tmp_path / "déplacé")
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "polygraphy", "typer", "rich"]))
import toolkit
print(sorted(toolkit.load({str(moved)!r}, device="cpu")([{str(scenes / "0.png")!r}])[0].labels.tolist()))
"""
    out, err = python("-c", code).communicate()
    assert out.strip() == "[0, 1]", err


def test_a_stacked_batch_and_images_of_mixed_sizes_give_what_each_gives_alone(tiny):
    stack = np.stack([scene(seed).pixels for seed in range(5)])
    stack[2] = 114
    mixed = [stack[0], stack[1].repeat(3, 0).repeat(2, 1), stack[2], stack[3][:, :50]]
    with toolkit.load(tiny, "ort", device="cpu", max_batch=4) as detector:
        for images, counts in ((stack, [2, 2, 0, 2, 2]), (mixed, [2, 2, 0, 1])):
            together = detector(images)
            assert list(map(len, together)) == counts
            for found, image in zip(together, images, strict=True):
                np.testing.assert_allclose(found.boxes, detector([image])[0].boxes, atol=1e-3)


def test_load_follows_a_report_only_if_it_is_about_these_graphs(package, caplog, monkeypatch):
    graphs = json.loads((package / "manifest.json").read_text())["variants"][0]["graphs"]
    report = {
        "tool": "wtk",
        "environment": {"gpu": None},
        "model": {"onnx_sha256": {name: graph["onnx"]["sha256"] for name, graph in graphs.items()}},
        "settings": {"device": "cpu"},
        "verdict": {
            "ranking": [{"backend": "torch", "precision": "fp32"}, {"backend": "ort", "precision": "fp16"}]
        },
    }
    (package / "report.json").write_text(json.dumps(report))
    assert toolkit.load(package, device="cpu", max_batch=1).backend == "torch"
    assert toolkit.load(package, "ort", device="cpu", max_batch=1).precision == "fp16"
    with monkeypatch.context() as host:
        host.setitem(sys.modules, "torch", None)
        assert toolkit.load(package, device="cpu", max_batch=1).backend == "ort"
    report["model"]["onnx_sha256"]["fp32"] = "0"
    (package / "report.json").write_text(json.dumps(report))
    assert toolkit.load(package, device="cpu", max_batch=1).backend == "ort"
    assert "an earlier export" in caplog.text


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("way", ["__call__", "stream"])
def test_a_generator_may_reuse_one_buffer(detector, way, scale):
    def camera():
        frame = np.empty((SIZE * scale, SIZE * scale, 3), np.uint8)
        for seed in range(20):
            frame[:] = scene(seed).pixels.repeat(scale, 0).repeat(scale, 1)
            yield frame

    for seed, found in zip(range(20), getattr(detector, way)(camera()), strict=True):
        assert_finds(found, scene(seed), scale)


def test_a_signal_handler_may_close_the_detector_during_a_call(tiny, monkeypatch):
    detector, run = toolkit.load(tiny, "ort", device="cpu", max_batch=1), OrtSessionBackend.run
    monkeypatch.setattr(
        OrtSessionBackend, "run", lambda *given: signal.raise_signal(signal.SIGUSR1) or run(*given)
    )
    before = signal.signal(signal.SIGUSR1, lambda *_: detector.close())
    try:
        assert_finds(detector([scene(0).pixels])[0], scene(0))
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(toolkit.BadInput, match="closed"):
        detector([scene(0).pixels])


@pytest.mark.parametrize(
    ("backend", "device"),
    [("ort", "cpu"), ("torch", "cpu"), pytest.param("ort", "cuda", marks=pytest.mark.gpu)],
)
def test_a_forked_child_is_told_of_the_fork_and_can_exit(tiny, backend, device):
    code = f"""
import os, sys, numpy, toolkit
load = lambda: toolkit.load({str(tiny)!r}, {backend!r}, device={device!r}, max_batch=1)
detector, image = load(), numpy.zeros((9, 9, 3), "uint8")
if os.fork():
    os.wait()
    print(len(detector([image])))
    sys.exit()
for get in (lambda: detector), load:
    try:
        print(len(get()([image])))
    except toolkit.Unavailable as error:
        print("fork" if "fork" in str(error) else error)
"""
    out, err = python("-c", code).communicate(timeout=120)
    assert out.split() == ["fork", "1" if (backend, device) == ("ort", "cpu") else "fork", "1"], err


@pytest.mark.parametrize(
    "content", ['{"tool": "wtk", "verd', '{"tool": "wtk", "verdict": {"ranking": [{}]}}']
)
def test_a_damaged_report_is_named(package, caplog, content):
    (package / "report.json").write_text(content)
    assert toolkit.load(package, device="cpu", max_batch=1).backend == "ort"
    assert "report.json is damaged" in caplog.text


def test_an_old_driver_gets_one_message_and_no_fallback(tiny, monkeypatch):
    def version(pointer):
        pointer._obj.value = 12040

    monkeypatch.setattr(cuda, "entry_point", lambda name: version)
    cuda.old_driver.cache_clear()
    try:
        with pytest.raises(toolkit.Unavailable, match=r"supports CUDA 12\.4.*driver 580"):
            toolkit.load(tiny)
        assert toolkit.load(tiny, device="cpu", max_batch=1).device == "cpu"
        result = wtk("doctor", "--backends", "ort", "-o", tiny.parent / "doctor")
        assert result.exit_code == 1 and "The driver is too old" in result.stdout
    finally:
        cuda.old_driver.cache_clear()


def test_a_gpu_older_than_turing_gets_one_message_whatever_its_driver(package, monkeypatch):
    pascal = Gpu(name="Tesla P100", compute_capability="6.0", memory_mb=16000, cuda="12.4", uuid="GPU-0")
    monkeypatch.setattr(cuda, "probe", lambda index=0: (pascal, ""))
    monkeypatch.setattr(cuda, "old_driver", lambda: "The driver is old. Install driver 580.")
    with pytest.raises(toolkit.Unavailable, match="nothing older than Turing"):
        toolkit.load(package)
    for command in "compare", "build-engine":
        result = wtk(command, package)
        assert result.exit_code == 3 and "Tesla P100" in result.stderr and "580" not in result.stderr
    result = wtk("doctor", "--backends", "ort", "-o", package.parent / "doctor")
    assert result.exit_code == 1 and "The GPU is too old" in result.stdout and "580" not in result.stdout
