"""Every kind of input gives the scene's boxes, on the CPU and on the GPU."""

import io
import itertools
import queue
import sqlite3
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import toolkit
from tests.runtime.media import jpeg, large
from tests.support import assert_finds, scene
from toolkit.runtime.gpu.jpeg import JpegDecoder

ON_BOTH = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=ON_BOTH)
def detector(request, tiny):
    with toolkit.load(tiny, "ort", device=request.param, precision="fp32", max_batch=4) as loaded:
        assert loaded.decode == ("gpu" if request.param == "cuda" else "cpu"), loaded.notes
        yield loaded


def both_ways(detector, make, **options):
    yield detector(make(), **options)
    yield list(detector.stream(make(), **options))
    yield list(detector.stream(iter(make()), **options))


class OnlyDlPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_inputs_of_every_kind_mix_freely(detector, tmp_path):
    def tensor(pixels):
        return torch.from_numpy(pixels).to(detector.device)

    def png(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def saved(pixels):
        (tmp_path / "a.jpg").write_bytes(jpeg(pixels))
        return tmp_path / "a.jpg"

    kinds = [
        *(jpeg, png, saved, Image.fromarray, np.array, tensor, toolkit.Frame),
        lambda pixels: bytearray(jpeg(pixels, progressive=True)),
        lambda pixels: memoryview(jpeg(np.rot90(pixels), orientation=6)),
        lambda pixels: io.BytesIO(jpeg(pixels)),
        lambda pixels: tensor(pixels).permute(2, 0, 1),
        lambda pixels: tensor(pixels).permute(2, 0, 1).contiguous()[None],
        lambda pixels: OnlyDlPack(tensor(np.pad(pixels, [(3, 0), (5, 0), (0, 1)]))[3:, 5:, :3]),
    ]
    for results in both_ways(detector, lambda: [kind(large(seed)) for seed, kind in enumerate(kinds)]):
        for seed, found in zip(range(len(kinds)), results, strict=True):
            assert_finds(found, scene(seed), 4)
    for kind in kinds:
        (found,) = detector(kind(large(3)))
        assert_finds(found, scene(3), 4)


def test_bgr_is_about_arrays_and_tensors_and_not_files(detector):
    bgr = [np.ascontiguousarray(scene(seed).pixels[..., ::-1]) for seed in range(3)]
    mixed = [bgr[0], torch.from_numpy(bgr[1]).to(detector.device), jpeg(scene(2).pixels, subsampling=0)]
    for images in mixed, np.stack(bgr), torch.from_numpy(np.stack(bgr)).to(detector.device):
        for results in both_ways(detector, lambda images=images: images, bgr=True):
            for seed, found in zip(range(3), results, strict=True):
                assert_finds(found, scene(seed))


def test_classes_and_indexing_keep_some_boxes(detector):
    (every,) = detector(pixels := scene(1).pixels)
    label = int(every.labels[1])
    for classes in [label], [detector.labels[label]], detector.labels[label], np.array([label]):
        for (found,) in both_ways(detector, lambda: [pixels], classes=classes):
            np.testing.assert_array_equal(found.boxes, every.boxes[[1]])
    for key in 1, -1, [1], slice(1, None), every.labels == label, [False, True]:
        assert every[key].boxes.tolist() == [every.boxes[1].tolist()] and every[key].labels.tolist() == [
            label
        ]
    assert len(every[[]]) == len(detector(pixels, classes=[])[0]) == 0
    for wrong, complaint in (["gren"], "such as 'green'"), ([3], "not one of the model's 3"), ([0.5], "0.5"):
        with pytest.raises(toolkit.BadInput, match=complaint):
            detector(pixels, classes=wrong)


def test_bad_inputs_are_named_by_a_call_and_keep_their_place_in_a_stream(detector):
    file = jpeg(large(0))
    for wrong, complaint in [
        (file[: len(file) // 2], "bytes cannot be read as an image.*truncated"),
        (b"", "format is unknown"),
        (io.StringIO("text"), "binary mode"),
        (torch.zeros(3, 8, 8, device=detector.device), "float32. Pass uint8"),
        (torch.zeros(3, 8, 3, dtype=torch.uint8, device=detector.device), "only one of those two ends"),
        (7, "Unsupported image type: int"),
    ]:
        with pytest.raises(toolkit.BadInput, match=complaint) as caught:
            detector([file, wrong])
        before, failed, after = detector.stream([file, wrong, jpeg(large(1))])
        assert failed.error == failed[:1].error == str(caught.value)
        assert_finds(before, scene(0), 4)
        assert_finds(after, scene(1), 4)


def test_a_damaged_file_never_shows_another_files_objects(detector):
    blank = jpeg(np.full_like(large(0), 114))
    spliced = blank[: len(blank) // 2] + b"\xff\xd9"
    counts = [len(found) for found in detector.stream([*[jpeg(large(0))] * 8, *[spliced] * 8] * 8)]
    assert counts == ([2] * 8 + [0] * 8) * 8


def test_a_live_source_is_never_held_back(detector):
    frames, sent = queue.Queue(), 0
    results, timer = detector.stream(iter(frames.get, None)), threading.Timer(60, frames.put, [None])
    timer.start()
    for burst in (1, 3, 6, 1):
        for seed in range(sent, sent + burst):
            frames.put(jpeg(large(seed)))
        for seed in range(sent, sent := sent + burst):
            assert_finds(next(results), scene(seed), 4)
    assert timer.is_alive()
    timer.cancel()
    frames.put(None)
    assert not list(results)


def test_a_generator_over_sqlite_stays_on_its_thread_without_prefetch(detector):
    store = SimpleNamespace(database=sqlite3.connect(":memory:"))
    store.database.execute("create table files (content)")
    store.database.executemany("insert into files values (?)", [[jpeg(large(seed))] for seed in range(3)])

    def files():
        yield from (content for (content,) in store.database.execute("select * from files"))

    with pytest.raises(toolkit.BadInput, match="prefetch=False"):
        list(detector.stream(files()))
    for seed, found in zip(range(3), detector.stream(files(), prefetch=False), strict=True):
        assert_finds(found, scene(seed), 4)


def test_a_camera_behind_a_tee_is_not_held_back(detector):
    given = []

    def camera():
        for seed in range(12):
            time.sleep(0.03)
            given.append(seed)
            yield large(seed)

    kept, passed = itertools.tee(camera())
    for seed, (_, found) in enumerate(zip(kept, detector.stream(passed, prefetch=False), strict=True)):
        assert_finds(found, scene(seed), 4)
        assert len(given) <= seed + 2


def test_what_an_iterable_holds_does_not_choose_its_thread(detector):
    def images(unrelated):
        threads.append(threading.current_thread())
        yield large(0)

    threads = []
    for prefetch in True, False:
        assert_finds(*detector.stream(images(sqlite3.connect(":memory:")), prefetch=prefetch), scene(0), 4)
    assert [thread is threading.current_thread() for thread in threads] == [False, True]


@pytest.mark.parametrize("way", ["call", "stream", "no prefetch"])
def test_frames_around_one_reused_buffer_keep_their_own_pixels(detector, way):
    def camera():
        buffer = large(0).copy()
        for seed in range(8):
            buffer[:] = large(seed)
            yield toolkit.Frame(buffer, seed)

    results = detector(camera()) if way == "call" else detector.stream(camera(), prefetch=way == "stream")
    for seed, found in zip(range(8), results, strict=True):
        assert_finds(found, scene(seed), 4)


def test_a_source_is_the_callers_again_once_the_stream_is_closed(detector):
    def camera():
        while not time.sleep(0.02):
            yield large(3)

    for found in detector.stream(source := camera()):
        assert_finds(found, scene(3), 4)
        break
    assert next(source).shape == large(3).shape


def test_an_iterable_with_a_read_method_is_no_file_and_results_fit_an_array(detector):
    class Camera:
        read = __iter__ = [large(0), large(1)].__iter__

    results = np.array(detector(Camera()))
    assert results.shape == (2,)
    assert_finds(results[1], scene(1), 4)


@pytest.mark.gpu
def test_closing_from_inside_the_decoder_as_a_signal_handler_would_does_not_hang(tiny, monkeypatch):
    detector = toolkit.load(tiny, "ort", max_batch=1, decode="gpu")
    decode = JpegDecoder.decode
    monkeypatch.setattr(JpegDecoder, "decode", lambda *given: detector.close() or decode(*given))
    with pytest.raises(toolkit.BadInput, match="closed"):
        detector(jpeg(large(0)))


def test_a_stack_of_the_input_size_gives_the_boxes_of_its_arrays(detector):
    arrays = np.stack([scene(seed).pixels for seed in range(6)])
    stack = torch.from_numpy(arrays).to(detector.device)
    for form in stack, stack.permute(0, 3, 1, 2).contiguous():
        for results in detector(form), detector.stream(form):
            for found, expected in zip(results, detector(arrays), strict=True):
                assert len(expected) and found.boxes == pytest.approx(expected.boxes, abs=0.01)


def test_a_generator_may_reuse_its_tensor(detector):
    def camera():
        frame = torch.empty(large(0).shape, dtype=torch.uint8, device=detector.device)
        for seed in range(30):
            yield frame.copy_(torch.from_numpy(large(seed)))

    for results in detector(camera()), detector.stream(camera()):
        for seed, found in zip(range(30), results, strict=True):
            assert_finds(found, scene(seed), 4)


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["torch", "dlpack", "interface"])
def test_work_on_the_callers_stream_is_waited_for_and_the_pixels_stay_on_the_gpu(tiny, protocol, monkeypatch):
    side, truth = torch.cuda.Stream(), torch.from_numpy(large(5)).cuda()
    with toolkit.load(tiny, "ort", max_batch=2, decode="cpu") as detector, torch.cuda.stream(side):
        monkeypatch.delattr("toolkit.runtime.preparing.on_host")
        for way in detector, detector.stream, lambda images: detector.stream(iter(images)):
            tensor = torch.zeros_like(truth)
            torch.cuda.synchronize()
            torch.cuda._sleep(100_000_000)
            tensor.copy_(truth)
            interface = tensor.__cuda_array_interface__ | {"version": 3, "stream": side.cuda_stream}
            forms = {
                "dlpack": OnlyDlPack(tensor),
                "interface": SimpleNamespace(__cuda_array_interface__=interface),
            }
            (found,) = way([forms.get(protocol, tensor)])
            assert_finds(found, scene(5), 4)


def test_decoding_on_the_gpu_is_refused_where_the_model_runs_on_the_cpu(tiny):
    with pytest.raises(toolkit.Unavailable, match="the model runs on the CPU"):
        toolkit.load(tiny, device="cpu", decode="gpu")
    with pytest.raises(toolkit.BadInput, match="Use auto, gpu or cpu"):
        toolkit.load(tiny, device="cpu", decode="nvjpeg")


@pytest.mark.gpu
def test_a_missing_gpu_decoder_is_noted_or_refused(tiny, monkeypatch):
    def missing():
        raise toolkit.Unavailable("nvJPEG is not installed")

    monkeypatch.setattr("toolkit.runtime.gpu.nvjpeg.library", missing)
    with toolkit.load(tiny, "ort", max_batch=1) as detector:
        assert detector.decode == "cpu" and "decoded on the CPU" in detector.notes[0]
        assert_finds(detector(jpeg(large(2)))[0], scene(2), 4)
    with pytest.raises(toolkit.Unavailable, match="cannot be decoded on the GPU"):
        toolkit.load(tiny, "ort", max_batch=1, decode="gpu")
