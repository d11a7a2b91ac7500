import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import toolkit
from tests.support import scene
from toolkit.runtime.scheduling.scheduler import LEAST_RUNNERS
from toolkit.runtime.stats import Stats

IMAGE = scene(0).pixels


def test_every_way_in_is_counted_and_the_warm_up_is_not(tiny):
    with toolkit.load(tiny, "ort", device="cpu", max_batch=4) as detector:
        assert detector.stats() == Stats({}, done=0, failed=0, refused=0, waiting=0)
        detector([IMAGE] * 6)
        list(detector.stream([IMAGE, b"junk", IMAGE, IMAGE]))
        detector.submit(IMAGE).result()
        assert detector.submit(b"junk").exception() and detector.submit(IMAGE, "high").exception()
        with pytest.raises(toolkit.BadInput):
            detector(b"junk")
    assert detector.stats() == Stats({1: 1, 2: 1, 3: 1, 4: 1}, done=10, failed=4, refused=0, waiting=0)


def test_a_full_queue_shows_as_waiting_and_refused(tiny):
    with toolkit.load(tiny, "ort", device="cpu", max_batch=1, max_queue=3) as detector:
        held, release, taken = threading.Semaphore(0), threading.Event(), 0

        def hold(_):
            if threading.current_thread() is not threading.main_thread():
                held.release()
                release.wait(30)

        for _ in range(LEAST_RUNNERS):  # a callback keeps each thread that runs batches
            while not held.acquire(timeout=0.2):
                detector.submit(IMAGE).add_done_callback(hold)
                taken += 1
        before = detector.stats().waiting
        for _ in range(3 - before):
            detector.submit(IMAGE)
        with pytest.raises(toolkit.Overloaded):
            detector.submit(IMAGE)
        stats = detector.stats()
        release.set()
    assert (stats.waiting, stats.refused) == (3, 1)
    assert (detector.stats().done, detector.stats().waiting) == (taken + 3 - before, 0)


def test_no_count_is_lost_between_threads(tiny):
    with toolkit.load(tiny, "ort", device="cpu", max_batch=4) as detector, ThreadPoolExecutor(6) as pool:
        list(pool.map(detector, [IMAGE] * 200))
    assert detector.stats().done == 200
