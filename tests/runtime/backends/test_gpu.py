"""Every backend on a real GPU."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.runtime.gpu.host import at_once, require_copier
from tests.support import (
    SIZE,
    TINY,
    assert_finds,
    assert_greedy,
    backends_of,
    chain,
    crowd,
    echo_image,
    export_model,
    fitted,
    layouts,
    noise,
    onnx_of,
    python,
    scene,
    wtk,
    zoo,
)
from toolkit.accuracy.matching import match_results
from toolkit.compare import schedule
from toolkit.engine.run import build_engine
from toolkit.package.folder import open_package
from toolkit.package.literals import FILTERS
from toolkit.package.manifest import Canvas, ProfileGoal
from toolkit.records.reader import read_report
from toolkit.runtime.backends.graph_runner import GraphRunner
from toolkit.runtime.gpu import copier, kernels, resizing, uploading
from toolkit.runtime.gpu.cuda import CudaError, Stream, call, primary_context

pytestmark = pytest.mark.gpu
BACKENDS = ["trt", "ort", "torch"]


@pytest.fixture(scope="module")
def built(tiny, with_engines):
    return with_engines(tiny, ["fp32", "fp16"], [1, 2, 4])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_slot_of_each_size_is_right_from_several_threads_with_graphs(built, backend, precision):
    def check(turn):
        truths = [scene(10 * turn + binding) for binding in range(turn % 6 + 1)]
        for found, truth in zip(detector([truth.pixels for truth in truths]), truths, strict=True):
            assert_finds(found, truth)

    with toolkit.load(built, backend, precision=precision, max_batch=4) as detector:
        assert (detector.device, detector.notes) == ("cuda", ())
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, range(48)))
        kept = detector([scene(1).pixels])[0]
        detector([scene(2).pixels])
    assert_finds(kept, scene(1))


@pytest.mark.parametrize("path", ["copier", "driver"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_streams_and_calls_overlap_without_mixing_their_images(built, backend, path, monkeypatch):
    if path != "driver":  # which batches this small take
        require_copier()
        monkeypatch.setattr(copier.Copier, "least_bytes", 1)
    truths = [scene(seed) for seed in range(37)]
    stack = np.stack([truth.pixels for truth in truths])
    mirrored = np.ascontiguousarray(stack[..., ::-1])[..., ::-1]  # the same pixels, not contiguous

    owner = Stream()
    with owner:
        pinned = owner.pinned_memory(stack.nbytes).reshape(stack.shape)
    pinned[:] = stack

    def check(turn):
        order = slice(None, None, 1 if turn % 2 else -1)
        images = (stack, list(stack), mirrored, pinned, stack)[turn % 5][order]
        results = detector(images) if turn % 4 == 3 else detector.stream(images, batch=turn % 4 + 2)
        for found, truth in zip(results, truths[order], strict=True):
            assert_finds(found, truth)

    with toolkit.load(built, backend, precision="fp16", max_batch=4) as detector:
        next(detector.stream(stack))  # dropped with a batch in flight
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, range(20)))
        unfinished = detector.stream(stack)
        next(unfinished)
    with pytest.raises(toolkit.BadInput, match="closed"):
        list(unfinished)
    assert not [thread for thread in threading.enumerate() if thread.name == "wtk-copy"]


@pytest.mark.parametrize(
    ("resize", "path", "kind"),
    [("stretch", "driver", "bilinear"), *(("letterbox", "copier", kind) for kind in FILTERS)],
)
def test_the_gpu_resizes_to_the_cpus_bytes(resize, path, kind, monkeypatch):
    if path == "driver":
        monkeypatch.setattr(copier, "library", lambda: None)
    canvas, stream = Canvas(height=300, width=333, resize=resize, filter=kind, masked=kind == "box"), Stream()
    shapes = [(1080, 1920), (2160, 3840), (2160, 3840), (1, 1), (640, 427), (31, 50), (682, 16384), (900, 3)]
    images = [noise(*shape, seed) for seed, shape in enumerate(shapes)]
    images += layouts(noise(480, 640)) + layouts(noise(300, 333))
    got = np.zeros((len(images), 300, 333, 3), np.uint8)
    with stream:
        uploader = uploading.Uploader(stream, got[:1], resizing.room_bytes(canvas))
        stream.on_close(uploader.close)
        device = stream.device_memory(got.nbytes)
        at_once(resizing.Resizer(stream, canvas, uploader).send, images, device, stream.handle)
        stream.wait()
        call("cuMemcpyDtoH", got.ctypes.data, device, got.nbytes)
    stream.close()
    np.testing.assert_array_equal(got, [fitted(image, canvas) for image in images])


def test_large_batches_in_quick_succession_arrive_whole():
    require_copier()
    source, stream = np.stack([noise(501, 499, seed) for seed in range(24)]), Stream()
    got = np.zeros_like(source[:16])
    with stream:
        uploader = uploading.Uploader(stream, stream.pinned_memory(got.nbytes).reshape(got.shape))
        stream.on_close(uploader.close)
        device = stream.device_memory(got.nbytes)
        for turn in range(500):
            batch = source[turn % 7 :][: turn % 16 + 1]
            at_once(uploader.send, list(batch) if turn % 3 else batch, device, stream.handle)
            stream.wait()
            call("cuMemcpyDtoH", got.ctypes.data, device, batch.nbytes)
            assert np.array_equal(got[: len(batch)], batch)
    stream.close()


@pytest.mark.parametrize("backend", BACKENDS)
def test_frames_of_any_size_give_the_boxes_that_resizing_on_the_cpu_gives(built, backend, monkeypatch):
    scales = [1, 3, 20, 2, 30, 1, 36, 7, 30]  # 36 is past the GPU's limit
    frames = [scene(seed).pixels.repeat(n, 0).repeat(n, 1)[: 90 * n] for seed, n in enumerate(scales)]
    frames += layouts(frames[1]) + layouts(scene(0).pixels)
    on_the_cpu, resize = [], Image.Image.resize
    with toolkit.load(built, backend, precision="fp32", max_batch=4) as detector:
        detector._preparer._gpu_resizes = False
        expected = detector(frames)
        detector._preparer._gpu_resizes = True
        monkeypatch.setattr(Image.Image, "resize", lambda *a: on_the_cpu.append(a[0].width) or resize(*a))
        for results in detector(frames), detector.stream(frames):
            for found, want in zip(results, expected, strict=True):
                assert len(want) and found.labels.tolist() == want.labels.tolist()
                np.testing.assert_array_equal(found.boxes, want.boxes)
    assert on_the_cpu == [36 * SIZE, SIZE] * 2  # across, then down


def test_a_driver_that_refuses_the_kernel_is_named_and_the_cpu_resizes(built, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "FOLDER", tmp_path)
    (tmp_path / "resize.ptx").write_text(".version 99.0\n.target sm_75\n")
    with toolkit.load(built, "trt") as detector:
        assert "resized on the CPU" in detector.notes[0]
        assert_finds(detector([scene(3).pixels.repeat(2, 0).repeat(2, 1)])[0], scene(3), 2)


def test_a_built_engine_is_checked_and_cached_and_not_built_again(built, tmp_path):
    engine, rebuilt = build_engine(shutil.copytree(built, tmp_path / "copy"), "fp16", [1, 2, 4])
    assert not rebuilt
    assert engine.checked and engine.matched == 1
    assert engine.gpu.name and engine.cache.bytes > 0 and engine.first_start.ready_s > 0


def test_a_lost_kernel_cache_is_named_and_filled_again(built, tmp_path):
    folder = shutil.copytree(built, tmp_path / "copy")
    before = open_package(folder).manifest.variants[0].engine("fp16")
    if before.library != "tensorrt-rtx":
        pytest.skip("only TensorRT-RTX has a kernel cache")
    (folder / before.cache.file).unlink()
    with toolkit.load(folder, "trt", max_batch=1) as detector:
        assert "wtk build-engine" in detector.notes[0]
    after, _ = build_engine(folder, "fp16", [1, 2, 4])
    assert after.plan == before.plan and (folder / after.cache.file).exists()


def test_tensorrt_and_onnx_runtime_never_import_torch(built):
    code = f"""
import sys, numpy, toolkit
for backend in ("trt", "ort"):
    with toolkit.load({str(built)!r}, backend, max_batch=1) as detector:
        print(detector.device, len(detector([numpy.zeros((50, 70, 3), "uint8")])), "torch" in sys.modules)
"""
    out, err = python("-c", code).communicate()
    assert out.splitlines() == ["cuda 1 False"] * 2, err


def test_load_takes_the_engine_by_default_and_refuses_sizes_beyond_it(built):
    with toolkit.load(built) as detector:
        assert (detector.backend, detector.precision, detector.max_batch) == ("trt", "fp16", 4)
    with pytest.raises(toolkit.BadInput, match="--batch 1-5"):
        toolkit.load(built, "trt", max_batch=5)


def test_an_engine_for_another_gpu_is_refused(built, tmp_path):
    folder = shutil.copytree(built, tmp_path / "copy")
    manifest = json.loads((folder / "manifest.json").read_text())
    for engine in manifest["variants"][0]["engines"]:
        engine["gpu"]["name"] = "Tesla T4"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(toolkit.BadInput, match=r"was built for Tesla T4.*wtk build-engine"):
        toolkit.load(folder, "trt")


def test_an_engine_that_disagrees_with_the_reference_is_not_kept(package, tmp_path):
    other = export_model(TINY, tmp_path / "other", mean=(0, 0, -0.5), precisions=["fp16"])
    manifest = json.loads((package / "manifest.json").read_text())
    manifest["variants"][0]["graphs"]["fp16"] = other.manifest.variants[0].graphs["fp16"].model_dump()
    (package / "manifest.json").write_text(json.dumps(manifest))
    shutil.copy(onnx_of(other, "fp16"), package)
    with pytest.raises(toolkit.CheckFailed, match="disagrees with the reference"):
        build_engine(package, "fp16", [1])
    assert not list(package.glob("*.engine"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("package", ["echo", "echo_with_nms"])
def test_nms_is_greedy_along_a_long_chain_and_in_a_crowd(request, package, tmp_path, backend):
    folder = shutil.copytree(request.getfixturevalue(package), tmp_path / "echo")
    if backend == "trt":
        build_engine(folder, "fp32", [2])
    with toolkit.load(folder, backend, precision="fp32", max_batch=2) as detector:
        long, short, mixed = detector([echo_image(rows) for rows in (chain(200), chain(5), crowd(0))], 0)
    assert_greedy(mixed, crowd(0))
    assert len(long) == 100
    assert_greedy(long, chain(200))
    assert_greedy(short, chain(5))


def test_sizes_that_share_a_profile_are_each_right(package):
    engine, _ = build_engine(package, "fp16", range(9, 18))
    assert [(profile.min, profile.max) for profile in engine.profiles] == [(9, 16), (17, 17)]
    with toolkit.load(package, "trt") as detector:
        for size in (3, 9, 12, 17):
            for seed, found in enumerate(detector([scene(seed).pixels for seed in range(size)])):
                assert_finds(found, scene(seed))


@pytest.mark.parametrize(
    ("model", "head", "backends"),
    [
        ("Masked", None, ["ort", "torch"]),
        ("OnlyDynamoCan", None, ["torch"]),
        ("classifier", "raw", ["ort", "torch"]),
    ],
)
def test_other_kinds_of_model_capture_and_agree_with_the_cpu(tmp_path, scenes, model, head, backends):
    folder = export_model(zoo(model), tmp_path, scenes, head=head).folder
    images = sorted(scenes.iterdir())
    with toolkit.load(folder, "ort", device="cpu", max_batch=1) as detector:
        expected = detector(images, 0.3)
    for backend in backends:
        with toolkit.load(folder, backend, precision="fp16", max_batch=2) as detector:
            assert detector.notes == ()
            assert match_results(expected, detector(images, 0.3)).matched > 0.95


@pytest.mark.parametrize("backend", ["ort", "torch"])
def test_a_model_that_cannot_be_captured_runs_without_graphs_and_says_so(tmp_path, scenes, backend):
    folder = export_model(zoo("Uncapturable"), tmp_path, scenes, ["fp32"]).folder
    with toolkit.load(folder, backend, precision="fp32", max_batch=2) as detector:
        assert "without CUDA graphs" in detector.notes[0]
        for seed, found in enumerate(detector([scene(seed).pixels for seed in range(3)])):
            assert_finds(found, scene(seed))


def test_compare_measures_every_backend_plain_and_tuned(built, scenes, tmp_path):
    folder = shutil.copytree(built, tmp_path / "copy")
    result = wtk(
        "compare", folder, "--batch", "1,2", "--precision", "fp16", "--images", scenes, "--quick", "--json"
    )
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [(row["status"], row["device"], row["accuracy"]["matched"]) for row in report["rows"]] == [
        ("ok", "cuda", 1)
    ] * 6
    assert all(row["gpu_memory"]["peak_mb"] > 0 for row in report["rows"])
    assert all(row["batches"][0]["device_p50_ms"] > 0 for row in report["rows"] if row["mode"] == "tuned")
    with toolkit.load(folder, max_batch=1) as detector:
        assert detector.backend == report["verdict"]["recommended"]["backend"]


def test_kernels_compiled_in_parts_make_a_whole_cache_and_losers_are_cut_short(package, scenes, monkeypatch):
    monkeypatch.setattr(schedule, "count_processes", lambda request: 6)
    flags = "--batch 1-4 --precision fp16 --backends trt,torch --json"
    result = wtk("compare", package, "--images", scenes, *flags.split())
    assert result.exit_code == 0, result.output
    rows = {row.name: row for row in read_report(package).measured}
    assert [row.accuracy.matched for row in rows.values()] == [1] * 4
    assert rows["torch fp16 plain"].cut_short and not rows["trt fp16 tuned"].cut_short
    engine = open_package(package).manifest.variants[0].engine("fp16")
    if engine.library == "tensorrt-rtx":
        assert engine.checked and engine.compilation.processes == 4 and engine.first_start is None
        with toolkit.load(package, "trt") as detector:
            # A start that had compiled anything would have added it.
            assert len(backends_of(detector).at(0).kernels()) == pytest.approx(engine.cache.bytes, rel=0.02)


@pytest.mark.parametrize("model", ["Squares", "Guarded"])
def test_values_outside_fp16s_range_come_out_right(tmp_path, scenes, model):
    export_model(zoo(model), tmp_path, scenes)
    build_engine(tmp_path, "fp16", [1])
    for backend in BACKENDS:
        with toolkit.load(tmp_path, backend, max_batch=1) as detector:
            assert detector.precision == ("fp32" if backend == "torch" else "fp16")
            assert_finds(detector([scene(7).pixels])[0], scene(7))


def test_files_saved_on_the_gpu_in_half_precision_export(tmp_path, scenes):
    import torch

    from tests.zoo import Yolov8

    model = Yolov8().cuda().half().eval()
    torch.jit.trace(model, torch.rand(1, 3, SIZE, SIZE).cuda().half(), check_trace=False).save(
        tmp_path / "trace.pt"
    )
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    export_model(tmp_path / "trace.pt", tmp_path / "traced", scenes)
    export_model(TINY, tmp_path / "loaded", scenes, weights=str(tmp_path / "weights.pt"))
    for name in ("traced", "loaded"):
        with toolkit.load(tmp_path / name, "torch", max_batch=1) as detector:
            assert_finds(detector([scene(7).pixels])[0], scene(7))


def test_onnx_runtime_serves_threads_that_outlive_the_main_one(built):
    code = f"""
import threading, numpy, toolkit
detector = toolkit.load({str(built)!r}, "ort", max_batch=1)
threading.Timer(0.5, lambda: print(len(detector([numpy.zeros((9, 9, 3), "uint8")])))).start()
"""
    process = python("-c", code)
    out, err = process.communicate()
    assert (out.strip(), process.returncode) == ("1", 0), err


def test_a_busy_size_runs_on_its_own_profile_inside_a_range(package):
    engine, _ = build_engine(package, "fp16", [1, 2, 3], demand=ProfileGoal(traffic={2: 99}, max_profiles=2))
    assert [(profile.min, profile.max) for profile in engine.profiles] == [(2, 2), (1, 3)]
    with toolkit.load(package, "trt") as detector:
        for size in (1, 2, 3):
            for seed, found in enumerate(detector([scene(seed).pixels for seed in range(size)])):
                assert_finds(found, scene(seed))


def test_compare_finds_nodes_on_the_cpu_and_another_process(tmp_path, scenes):
    export_model(zoo("NeedsTheCpu"), tmp_path, scenes, ["fp32"])
    primary_context()  # this process is the other one
    options = ("--backends", "ort", "--batch", 1, "--images", scenes, "--quick", "--json")
    out, err = python("-m", "toolkit", "compare", tmp_path, *options).communicate()
    assert {"cpu-nodes", "neighbours"} <= {finding["kind"] for finding in json.loads(out)["findings"]}, err


def test_detectors_that_load_at_once_all_keep_their_graphs(built):
    def load_and_check(backend):
        with toolkit.load(built, backend, precision="fp16", max_batch=4) as detector:
            for seed in range(40):
                assert_finds(detector([scene(seed).pixels])[0], scene(seed))
            return detector.notes

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(load_and_check, BACKENDS * 3)) == [()] * 9


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_users_own_cuda_thread_neither_fails_nor_costs_the_graphs(built, backend):
    import torch

    def allocate_and_compute():
        while not loaded.wait(0.001):
            assert torch.ones(1 << 20, device="cuda").sum().item() == 1 << 20
            owner = Stream()
            with owner:
                owner.device_memory(1 << 20)
            owner.close()

    with ThreadPoolExecutor(1) as pool:
        loaded = threading.Event()
        try:
            user = pool.submit(allocate_and_compute)
            detector = toolkit.load(built, backend, precision="fp16", max_batch=4)
        finally:
            loaded.set()
        user.result()
    with detector:
        assert detector.notes == ()
        assert_finds(detector([scene(1).pixels])[0], scene(1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_capture_that_another_thread_spoils_is_made_again(built, backend, monkeypatch):
    record, refused = GraphRunner.record, []

    def wait_for_the_device():
        with owner:
            try:
                call("cuCtxSynchronize")
            except CudaError as error:
                refused.append(error)

    def spoilt_twice(self, enqueue, capture=None):
        turns = iter(range(2))

        def interrupted():
            if next(turns, None) is not None:
                (thread := threading.Thread(target=wait_for_the_device)).start()
                thread.join()
            enqueue()

        return record(self, interrupted, capture)

    owner = Stream()
    monkeypatch.setattr(GraphRunner, "record", spoilt_twice)
    with toolkit.load(built, backend, precision="fp16", max_batch=2) as detector:
        assert detector.notes == () and len(refused) == (
            10 if backend == "trt" else 6
        )  # twice for each graph
        for seed, found in enumerate(detector([scene(seed).pixels for seed in range(3)])):
            assert_finds(found, scene(seed))
    owner.close()


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_streams_run_batches_and_give_the_same_boxes(built, backend):
    images = [scene(seed).pixels for seed in range(4)]
    with toolkit.load(built, backend, precision="fp16", max_batch=4, device="cuda:0") as detector:
        lanes, expected, results = detector._scheduler.lanes, detector(images), []
        assert len({lane.backends.at(0).stream for lane in lanes}) == (3 if backend == "trt" else 2)
        with ExitStack() as busy:
            for lane in lanes[:-1]:
                busy.enter_context(lane.lock)
                results += [*detector(images), *detector.stream(images * 5)]
        results += detector.stream(images * 500)
    for found, want in zip(results, expected * (494 + 6 * len(lanes)), strict=True):
        np.testing.assert_allclose(found.boxes, want.boxes, atol=0.1)


def test_a_second_stream_that_fails_is_noted(built, monkeypatch):
    def no_memory(*_):
        raise CudaError("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr("toolkit.runtime.backends.trt.TrtBackend.twin", no_memory)
    with toolkit.load(built, "trt") as detector:
        assert "one CUDA stream" in detector.notes[0] and "OUT_OF_MEMORY" in detector.notes[0]
        assert_finds(detector.submit(scene(1).pixels).result(), scene(1))


def test_a_gpu_that_is_not_there_is_named(built):
    for backend in BACKENDS:
        with pytest.raises(toolkit.Unavailable, match="no cuda:99 among"):
            toolkit.load(built, backend, device="cuda:99")
