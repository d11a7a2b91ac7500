from dataclasses import replace

import numpy as np

from tests.support import TINY, export_model, onnx_of
from toolkit import Detections
from toolkit.accuracy.matching import Agreement, match_results
from toolkit.accuracy.reference import as_returned, load_reference
from toolkit.accuracy.yardstick import Yardstick
from toolkit.export.fp16_emulation import run_half
from toolkit.package.folder import open_package


def boxes(scores):
    """In a row, and apart."""
    left = 20 * np.arange(len(scores), dtype=np.float32)[:, None]
    return Detections(
        left * [1, 0, 1, 0] + [0, 0, 10, 10], np.float32(scores), np.zeros(len(scores), np.int32)
    )


def test_only_boxes_that_the_model_itself_moves_are_left_out():
    expected, rerun = boxes([0.9] * 30 + [0.6, 0.35, 0.35]), boxes([0.9] * 30 + [0.53, 0.42, 0.42])
    found = boxes([0.9] * 30 + [0.45, 0.55, 0.55])
    assert match_results([expected], [found]) == Agreement(30, 1, 2)
    assert Yardstick([expected], [[rerun]]).agreement([found]) == Agreement(30, 0, 0)
    # The same three differences are evidence against an engine where the reruns agree.
    steady = Yardstick([expected], [[expected]]).agreement([found])
    assert steady == Agreement(30, 1, 2) and steady.contradicts("fp32")
    assert Yardstick([expected], [[rerun]]).agreement([found[2:]]) == Agreement(28, 2, 0)


def test_a_model_that_is_sure_of_nothing_is_held_to_its_best_guesses():
    expected = boxes(np.geomspace(0.02, 0.002, 25))
    yardstick = Yardstick([expected], [[expected]])
    assert yardstick.agreement([replace(expected, scores=expected.scores * 1.05)]).matched == 1
    for wrong in expected[:0], replace(expected, scores=expected.scores / 2):
        assert yardstick.agreement([wrong]).contradicts("fp16")


def test_scores_that_are_all_alike_verify_nothing():
    expected = boxes([0.01] * 1000)
    assert Yardstick([expected], [[expected]]).agreement([expected[::2]]).matched is None


def test_the_packages_reference_passes_its_fp16_graph_and_fails_another_models(tiny, tmp_path):
    package = open_package(tiny)
    manifest, (variant,) = package.manifest, package.manifest.variants
    inputs, yardstick = load_reference(tiny / variant.reference.file, manifest, variant, "fp16")

    def agreement(package):
        outputs = run_half(onnx_of(package, "fp16"), inputs, tmp_path)
        return yardstick.agreement(as_returned(outputs, manifest, variant))

    assert agreement(package).matched == 1 and agreement(package).paired >= 10
    other = export_model(TINY, tmp_path / "other", mean=(0, 0, -0.5), precisions=["fp16"])
    assert agreement(other).contradicts("fp16")
