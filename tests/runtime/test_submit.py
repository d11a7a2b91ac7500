"""`Detector.submit`, and calls from several threads. A gate holds the real backend, to make them wait."""

import asyncio
import gc
import io
import random
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image

import toolkit
from tests.runtime.media import jpeg
from tests.support import TALL, WIDE, assert_finds, backends_of, python, scene, shaped_scene
from toolkit.images.decoding import Encoded
from toolkit.runtime.detections import Selection
from toolkit.runtime.job import Job, Mailbox, Options
from toolkit.runtime.scheduling.crew import THREAD_NAME


class Gate:
    """Holds each batch until `open` is set, and notes its shape."""

    def __init__(self, detector):
        self.open, self.entered, self.shapes = threading.Event(), threading.Event(), []
        for part in map(backends_of(detector).at, range(len(detector.sizes))):
            part.run = lambda batch, _, run=part.run: self._hold(batch) or run(batch)

    def _hold(self, batch):
        self.shapes.append(np.shape(batch)[:3])
        self.entered.set()
        assert self.open.wait(30)

    @property
    def sizes(self):
        return [shape[0] for shape in self.shapes]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def held(folder, first=None, **options):
    """A detector that is busy with one request."""
    detector = toolkit.load(folder, device="cpu", max_batch=4, **options)
    gate = Gate(detector)
    future = detector.submit(scene(0).pixels if first is None else first)
    assert gate.entered.wait(30)
    return detector, gate, future


def test_every_kind_of_input_gives_what_a_call_gives(tiny, scenes):
    pixels = scene(1).pixels
    inputs = [pixels, scenes / "1.png", jpeg(pixels), io.BytesIO(jpeg(pixels)), Image.fromarray(pixels)]
    inputs += [torch.from_numpy(pixels).permute(2, 0, 1), toolkit.Frame(pixels), pixels[None]]
    with toolkit.load(tiny, device="cpu", max_batch=4) as detector:
        for future in [*map(detector.submit, inputs), detector.submit(pixels[..., ::-1], bgr=True)]:
            assert_finds(future.result(30), scene(1), min_iou=0.85)


def test_whatever_waited_goes_as_one_batch_with_its_own_options(tiny):
    detector, gate, first = held(tiny)
    options = [{}, {"threshold": 1}, {"classes": "blue"}, {}, {}, {}]
    futures = [detector.submit(scene(seed).pixels, **each) for seed, each in enumerate(options)]
    gate.open.set()
    results = [future.result(30) for future in futures]
    assert gate.sizes == [1, 4, 2] and len(first.result()) == 2
    assert len(results[1]) == 0 and results[2].labels.tolist() == [2]
    for seed in 0, 3, 4, 5:
        assert_finds(results[seed], scene(seed))


def test_batches_are_of_one_input_size_and_the_oldest_goes_first(two_sizes):
    def fitted(seed, size):
        return shaped_scene(seed, size)[::2, ::2].copy()

    detector, gate, _ = held(two_sizes, fitted(0, WIDE))
    futures = [
        detector.submit(fitted(seed, size)) for seed, size in enumerate([TALL, WIDE, WIDE, TALL, WIDE])
    ]
    gate.open.set()
    for seed, future in enumerate(futures):
        assert_finds(future.result(30), scene(seed))
    assert gate.shapes == [(1, *WIDE), (2, *TALL), (3, *WIDE)]


def test_a_bad_request_fails_alone_through_its_future(tiny):
    detector, gate, _ = held(tiny)
    pixels = scene(1).pixels
    bad = [detector.submit(each) for each in (b"junk", "absent.jpg", 7, pixels / 255, [pixels] * 2, iter([]))]
    bad += [detector.submit(pixels, 2), detector.submit(pixels, classes="cow")]
    good = detector.submit(jpeg(pixels))
    assert all(isinstance(future.exception(30), toolkit.BadInput) for future in bad)
    gate.open.set()
    assert len(good.result(30)) == 2


def test_an_image_that_the_backend_fails_on_fails_alone(tiny):
    detector, gate, _ = held(tiny)
    with_gate = gate._hold
    gate._hold = lambda batch: with_gate(batch) or (1 / int(all(image.any() for image in batch)) and None)
    futures = [detector.submit(scene(1).pixels * factor) for factor in (1, 0, 1)]
    gate.open.set()
    assert [type(future.exception(30)) for future in futures] == [type(None), ZeroDivisionError, type(None)]


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_frees_its_place(tiny):
    detector, gate, first = held(tiny, max_queue=2)
    dropped, kept = (detector.submit(scene(seed).pixels) for seed in (1, 2))
    with pytest.raises(toolkit.Overloaded, match="max_queue is 2"):
        detector.submit(scene(3).pixels)
    assert dropped.cancel() and not first.cancel() and wait([dropped], 0).done
    last = detector.submit(scene(3).pixels)
    gate.open.set()
    assert_finds(kept.result(30), scene(2))
    assert_finds(last.result(30), scene(3))
    assert gate.sizes == [1, 2]


def test_calls_from_several_threads_are_merged_and_never_refused(tiny):
    detector, gate, _ = held(tiny, max_queue=1)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(detector, [scene(seed).pixels]) for seed in range(3)]
        until(lambda: detector.stats().waiting == 3)
        gate.open.set()
    for seed, call in enumerate(calls):
        assert_finds(call.result()[0], scene(seed))
    assert gate.sizes == [1, 3]


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME)]


def test_one_caller_needs_no_thread_and_a_dropped_detector_leaves_none(tiny):
    gc.collect()
    before, detector = set(threads()), toolkit.load(tiny, device="cpu", max_batch=2)
    detector(scene(0).pixels)
    assert set(threads()) <= before
    pixels = scene(1).pixels
    image, future = weakref.ref(pixels), detector.submit(pixels)
    del detector, pixels
    assert future.done() and len(future.result()) == 2 and set(threads()) <= before and image() is None


def test_close_finishes_what_was_submitted(tiny):
    detector, gate, _ = held(tiny)
    futures = [detector.submit(jpeg(scene(seed).pixels)) for seed in range(30)]
    threading.Timer(0.05, gate.open.set).start()
    detector.close()
    assert all(future.done() and len(future.result()) == 2 for future in futures)
    for use in detector.submit, detector:
        with pytest.raises(toolkit.BadInput, match="closed"):
            use(scene(0).pixels)


def test_an_exception_in_a_with_block_does_not_wait_for_the_queue(tiny):
    detector, gate, first = held(tiny)
    waiting = detector.submit(scene(1).pixels)
    waiting.add_done_callback(lambda _: gate.open.set())
    with pytest.raises(KeyboardInterrupt), detector:
        raise KeyboardInterrupt
    assert first.done() and len(first.result()) == 2 and "closed" in str(waiting.exception(0))


def test_a_callback_may_call_the_detector_and_close_it(tiny):
    detector, gate, first = held(tiny)
    results = []
    first.add_done_callback(lambda _: results.extend(detector(scene(1).pixels)) or detector.close())
    others = [detector.submit(scene(2).pixels) for _ in range(20)]
    gate.open.set()
    assert not wait(others, 30).not_done
    until(lambda: not hasattr(backends_of(detector).at(0), "_session"))
    assert_finds(results[0], scene(1))


def test_asyncio_awaits_a_request_and_cancels_it(tiny):
    detector, gate, _ = held(tiny)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(detector.submit(scene(1).pixels)), 0.01)
        await asyncio.sleep(0)
        gate.open.set()
        return await asyncio.wrap_future(detector.submit(scene(2).pixels))

    assert_finds(asyncio.run(main()), scene(2))
    assert gate.sizes == [1, 1]


def test_a_program_may_end_with_requests_waiting(tiny):
    program = "import sys, toolkit\nd = toolkit.load(sys.argv[1], device='cpu')\n"
    program += "futures = [d.submit('toolkit/samples/cat.jpg') for _ in range(200)]\nprint(len(futures))"
    process = python("-c", program, tiny)
    assert process.communicate(timeout=60) == ("200\n", "") and process.returncode == 0


@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("trt", "ort", "torch"))]
)
def test_a_crowd_of_requests_calls_streams_and_cancellations_gets_its_own_results(package, backend):
    if backend == "trt":
        from toolkit.engine.run import build_engine

        build_engine(package, "fp16", [2, 4])
    detector = toolkit.load(
        package, *[backend] * (backend != "cpu"), device="cpu" if backend == "cpu" else "cuda", max_batch=4
    )
    scenes = [scene(seed) for seed in range(6)]
    forms = [[each.pixels, each.pixels.repeat(2, 0).repeat(2, 1), jpeg(each.pixels)] for each in scenes]
    if backend != "cpu":
        forms = [[*each, torch.from_numpy(each[0]).cuda()] for each in forms]

    def client(seed):
        rng, checked = random.Random(seed), 0
        for _ in range(10 if backend == "cpu" else 60):
            picks = [(rng.randrange(6), rng.randrange(len(forms[0]))) for _ in range(rng.randint(1, 7))]
            images, way = [forms[at][form] for at, form in picks], rng.randrange(4)
            if way < 2:
                futures = list(map(detector.submit, images))
                results = [None if way and each.cancel() else each.result(30) for each in futures]
            else:
                results = list(detector(images) if way == 2 else detector.stream(images))
            for (at, form), found in zip(picks, results, strict=True):
                if found is not None:
                    assert_finds(found, scenes[at], 1 + (form == 1), 0.8)
                    checked += 1
        return checked

    with detector, ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(client, range(6))) > 100
    assert (
        max(detector.stats().batches) > 1
        and detector.stats().waiting == 0
        and not detector._scheduler.queue.is_working
    )


def test_a_callback_that_exits_costs_no_other_request_its_result(tiny, caplog):
    detector, gate, _ = held(tiny)
    futures = [detector.submit(scene(1).pixels) for _ in range(12)]
    for future in futures:
        future.add_done_callback(sys.exit)
    gate.open.set()
    detector.close()
    assert [len(future.result(0)) for future in futures] == [2] * 12 and "callback failed" in caplog.text


def test_close_does_not_wait_for_a_future_whose_lock_its_own_thread_holds(tiny):
    detector, gate, first = held(tiny)
    with first._condition:  # as when a signal handler interrupts first.done()
        gate.open.set()
        detector.close()
    assert len(first.result(30)) == 2


def test_an_exit_handler_can_still_call_a_detector_that_has_batched(tiny):
    program = "import atexit, sys\natexit.register(lambda: print(len(d('toolkit/samples/cat.jpg'))))\n"
    program += "import toolkit\nd = toolkit.load(sys.argv[1], device='cpu')\nd.submit(b'junk').exception()"
    assert python("-c", program, tiny).communicate(timeout=60) == ("1\n", "")


def test_streams_and_requests_share_a_batch(tiny):
    detector, gate, _ = held(tiny)
    with ThreadPoolExecutor(2) as pool:
        streams = [pool.submit(list, detector.stream([scene(seed).pixels])) for seed in (1, 2)]
        until(lambda: len(detector._scheduler.queue._ready[0]) == 2)
        request = detector.submit(scene(3).pixels)
        assert detector.stats().waiting == 1
        gate.open.set()
    for seed, found in enumerate([*streams[0].result(), *streams[1].result(), request.result(30)], 1):
        assert_finds(found, scene(seed))
    assert gate.sizes == [1, 3]


def test_a_callback_may_stream(tiny):
    detector, gate, first = held(tiny)
    results = []
    first.add_done_callback(lambda _: results.extend(detector.stream(iter([b"junk", jpeg(scene(1).pixels)]))))
    gate.open.set()
    until(lambda: len(results) == 2)
    assert results[0].error
    assert_finds(results[1], scene(1))


def test_streams_of_arrays_do_not_keep_a_file_from_its_decoder(tiny):
    detector, gate, _ = held(tiny)
    ready = detector._scheduler.queue._ready[0]
    with ThreadPoolExecutor(3) as pool:
        streams = [pool.submit(list, detector.stream([scene(1).pixels] * 16)) for _ in range(3)]
        try:
            until(lambda: len(ready) == 48)
            request = detector.submit(jpeg(scene(2).pixels))
            until(lambda: len(ready) == 49)
        finally:
            gate.open.set()
    assert_finds(request.result(30), scene(2), min_iou=0.85)
    assert [len(each.result()) for each in streams] == [16] * 3


def test_close_does_not_wait_for_ever_for_threads_that_need_locks_of_its_own_thread(tiny, monkeypatch):
    monkeypatch.setattr("toolkit.runtime.scheduling.crew._PATIENCE_S", 0.1)
    detector, gate, _ = held(tiny)
    futures = [detector.submit(scene(1).pixels) for _ in range(20)]
    with ExitStack() as locks:  # as when a signal handler interrupts concurrent.futures.wait
        for future in futures:
            locks.enter_context(future._condition)
        gate.open.set()
        detector.close()
    assert [len(future.result(30)) for future in futures] == [2] * 20


def test_a_future_that_its_owner_has_failed_costs_no_other_its_result(tiny):
    detector, gate, _ = held(tiny)
    futures = [detector.submit(scene(1).pixels) for _ in range(12)]
    for future in futures[:8]:
        future.set_exception(TimeoutError())
    gate.open.set()
    assert [len(future.result(30)) for future in futures[8:]] == [2] * 4


def test_a_file_is_not_lost_when_offering_it_to_the_gpu_is_interrupted(tiny):
    def interrupted(_):
        raise KeyboardInterrupt

    with toolkit.load(tiny, device="cpu", max_batch=2) as detector:
        mailbox, queue = Mailbox(), detector._scheduler.queue
        queue._start, start = interrupted, queue._start
        with pytest.raises(KeyboardInterrupt):
            file = Encoded("", jpeg(scene(1).pixels))
            detector._scheduler.put([Job(file, Options(Selection(0.5), 2, 1), mailbox)])
        queue._start = start
        assert len(detector.submit(scene(2).pixels).result(30)) == len(mailbox.collect(0)) == 2
