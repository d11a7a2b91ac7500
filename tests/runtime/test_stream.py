import threading
import time
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.support import assert_finds, backends_of, python, scene
from toolkit.runtime.preparing import Preparer
from toolkit.runtime.scheduling.window import READER_NAME


@pytest.fixture(scope="module")
def detector(tiny):
    with toolkit.load(tiny, "ort", device="cpu", max_batch=4) as loaded:
        yield loaded


@pytest.mark.parametrize(("workers", "batch"), [(1, 1), (4, 3), (None, None)])
def test_results_keep_the_order_of_images_that_decode_at_different_speeds(detector, tmp_path, workers, batch):
    scales = [12, 1, 1, 6, 1, 2, 1]
    for seed, scale in enumerate(scales):
        Image.fromarray(scene(seed).pixels.repeat(scale, 0).repeat(scale, 1)).save(tmp_path / f"{seed}.png")
    paths = sorted(tmp_path.iterdir())
    streamed = list(detector.stream(paths, workers=workers, batch=batch))
    for seed, (found, called) in enumerate(zip(streamed, detector(paths), strict=True)):
        assert_finds(found, scene(seed), scales[seed])
        np.testing.assert_allclose(found.boxes, called.boxes, atol=1e-3)


def test_unreadable_images_keep_their_places_and_the_rest_go_on(detector, scenes, tmp_path, caplog):
    (tmp_path / "cut.png").write_bytes((scenes / "0.png").read_bytes()[:200])
    bad = [tmp_path / "cut.png", tmp_path / "absent.jpg"]
    found = list(detector.stream([*bad, scenes / "1.png", bad[0], scenes / "2.png"], batch=2))
    assert [bool(each.error) for each in found] == [True, True, False, True, False]
    assert "cut.png" in found[0].error and len(found[0]) == 0 and "absent.jpg" in caplog.text
    assert_finds(found[2], scene(1))
    assert_finds(found[4], scene(2))


def test_a_pil_image_may_be_closed_once_it_has_been_handed_over(detector, scenes):
    def opened():
        for seed in range(6):
            with Image.open(scenes / f"{seed}.png") as image:
                yield image

    for seed, found in zip(range(6), detector.stream(opened(), workers=4), strict=True):
        assert_finds(found, scene(seed))


def test_an_endless_source_is_read_only_a_little_ahead_and_breaking_off_ends_its_reader(detector):
    taken = count()
    endless = (scene(next(taken)).pixels for _ in count())
    for seed, found in enumerate(islice(detector.stream(endless, workers=2, batch=4), 40)):
        assert_finds(found, scene(seed))
    assert next(taken) <= 40 + 4 * 4
    for thread in threading.enumerate():
        if thread.name == READER_NAME:
            thread.join(10)
            assert not thread.is_alive()


def test_what_a_failing_source_gave_is_not_lost(detector):
    def camera():
        yield from (scene(seed).pixels for seed in range(6))
        raise ConnectionError("unplugged")

    results = detector.stream(camera())
    for seed in range(6):
        assert_finds(next(results), scene(seed))
    with pytest.raises(ConnectionError):
        next(results)


def test_no_later_result_takes_the_place_of_an_image_that_the_backend_failed_on(detector, monkeypatch):
    run = (backend := backends_of(detector).at(0)).run
    monkeypatch.setattr(
        backend, "run", lambda batch, _: 1 // all(each.any() for each in batch) and run(batch)
    )
    results = detector.stream([scene(seed).pixels * (seed != 2) for seed in range(8)], batch=2)
    for seed in 0, 1:
        assert_finds(next(results), scene(seed))
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("workers", [3, 1])
def test_so_many_workers_decode_at_once_and_batches_are_full(tiny, scenes, monkeypatch, workers):
    busy, seen, on_cpu = set(), [], Preparer.on_cpu

    def slowly(preparer, job, postpones_large):
        busy.add(job)
        time.sleep(0.02)
        seen.append(len(busy))
        busy.remove(job)
        on_cpu(preparer, job, postpones_large)

    monkeypatch.setattr(Preparer, "on_cpu", slowly)
    detector = toolkit.load(tiny, "ort", device="cpu", max_batch=4)
    assert len(list(results := detector.stream([scenes / "0.png"] * 14, workers=workers))) == 14
    assert max(seen) == workers and results.waited_s > 0.02
    assert detector.stats().batches == {4: 3, 2: 1}


def test_a_thread_that_outlives_the_main_one_can_stream(tiny, scenes):
    code = f"""
import threading, toolkit
detector = toolkit.load({str(tiny)!r}, "ort", device="cpu", max_batch=1)
threading.Timer(0.3, lambda: print(*map(len, detector.stream([{str(scenes / "0.png")!r}] * 2)))).start()
"""
    out, err = python("-c", code).communicate()
    assert out.split() == ["2", "2"], err


@pytest.mark.parametrize("wrong", [{"workers": 0}, {"batch": 5}, {"threshold": 2}])
def test_bad_settings_are_refused_before_the_first_result_is_asked_for(detector, wrong):
    with pytest.raises(toolkit.BadInput, match=next(iter(wrong))):
        detector.stream([], **wrong)
