import threading
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.support import assert_finds, python, scene
from toolkit.runtime.conveyor import READER_NAME, Conveyor
from toolkit.runtime.detections import NOTHING
from toolkit.runtime.stats import Counts
from toolkit.runtime.streaming import Results, Started
from toolkit.system.threads import THREAD_NAME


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


def test_an_endless_source_is_read_only_a_little_ahead_and_breaking_off_ends_the_threads(detector):
    taken = count()
    endless = (scene(next(taken)).pixels for _ in count())
    for seed, found in enumerate(islice(detector.stream(endless, workers=2, batch=4), 40)):
        assert_finds(found, scene(seed))
    assert next(taken) <= 40 + 4 * 4
    for thread in threading.enumerate():
        if thread.name.startswith((THREAD_NAME, READER_NAME)):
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


def test_no_later_result_takes_the_place_of_a_batch_that_failed(detector):
    def start(prepared):
        numbers = [int(pixels[0, 0, 0]) for pixels, *_ in prepared]
        return Started(lambda: [1 // (2 not in numbers) * number for number in numbers])

    frames = (toolkit.Frame(np.full_like(scene(0).pixels, number)) for number in range(8))
    conveyor = Conveyor(frames, detector._preparer, workers=2, batch=2, source="held")
    results = Results(conveyor, start, NOTHING, Counts())
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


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
