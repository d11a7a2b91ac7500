import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit
from tests.support import assert_greedy, chain, echo_image
from toolkit.runtime.backends.ort_session import cpu_session


@pytest.fixture(scope="module", params=["ort", "torch"])
def detector(request, echo):
    with toolkit.load(echo, request.param, device="cpu", max_batch=2) as loaded:
        yield loaded


@st.composite
def crowds(draw):
    """Boxes packed tightly enough to form chains, each with its own score."""
    spread = draw(st.sampled_from([10, 40, 255]))
    place, side = st.integers(0, spread), st.integers(0, 40)
    boxes = draw(st.lists(st.tuples(place, place, side, side, st.integers(0, 2)), max_size=120))
    scores = draw(st.permutations(range(1, 256)))
    return [(*box[:4], score, box[4]) for box, score in zip(boxes, scores, strict=False)]


@settings(max_examples=60, deadline=None)
@given(crowds(), crowds())
def test_nms_equals_torchvisions(detector, first, second):
    for rows, found in zip(
        (first, second), detector([echo_image(first), echo_image(second)], 0), strict=True
    ):
        assert_greedy(found, rows)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0] * 9 + [1])), min_size=20, max_size=110))
def test_nms_equals_torchvisions_on_uneven_chains(detector, links):
    places = np.cumsum([step for step, _ in links])
    rows = [(20 + int(places[i]), 100, 5, 40, 255 - i, label) for i, (_, label) in enumerate(links)]
    assert_greedy(detector([echo_image(rows)], 0)[0], rows)


@pytest.mark.parametrize("length", [2, 7, 8, 9, 10, 11, 200])
def test_every_other_box_of_a_chain_survives(detector, length):
    (found,) = detector([echo_image(chain(length))], 0)
    assert len(found) == (length + 1) // 2
    assert_greedy(found, chain(length))


def test_a_threshold_cuts_the_same_answer_short(detector):
    (found,) = detector([echo_image(chain(200))], 200.5 / 255)
    assert_greedy(found, chain(55))


def test_the_graph_marks_only_what_it_could_not_settle(echo):
    images = np.stack([echo_image(chain(5)), echo_image(chain(200))])
    boxes, scores, labels = cpu_session(echo / "model.fp32.onnx").run(None, {"images": images})
    assert (scores[0] > 0).sum() == 3
    assert not boxes[0, 3:].any() and not labels[0, 3:].any()
    assert labels[1, -1] == -1 - 4 and scores[1, -1] == 0
    assert (np.diff(scores) <= 0).all()
