import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit
from tests.support import assert_greedy, chain, echo_image
from toolkit.runtime.backends.ort_session import cpu_session


@pytest.fixture(
    scope="module", params=[("echo", "ort"), ("echo", "torch"), ("echo_with_nms", "ort")], ids=str
)
def detector(request):
    package, backend = request.param
    with toolkit.load(request.getfixturevalue(package), backend, device="cpu", max_batch=2) as loaded:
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


def test_nms_in_the_graph_marks_only_what_it_could_not_settle(echo_with_nms):
    images = np.stack([echo_image(chain(5)), echo_image(chain(200))])
    boxes, scores, labels = cpu_session(echo_with_nms / "model.fp32.onnx").run(None, {"images": images})
    assert (scores[0] > 0).sum() == 3
    assert not boxes[0, 3:].any() and not labels[0, 3:].any()
    assert labels[1, -1] == -1 - 4 and scores[1, -1] == 0
    assert (np.diff(scores) <= 0).all()


def test_nms_in_the_graph_has_no_product_in_fp32(echo_with_nms):
    graph = onnx.shape_inference.infer_shapes(onnx.load(echo_with_nms / "model.fp32.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = {types[node.output[0]] for node in graph.node if node.op_type == "MatMul"}
    assert products == {onnx.TensorProto.FLOAT16}
