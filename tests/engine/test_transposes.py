"""NMS over few candidates at batch 1, which TensorRT-RTX turns into a reduction."""

import shutil

import pytest

import toolkit
from tests.engine.interfaces import build_and_check, lost_transposes
from tests.support import ECHO_IOU, assert_greedy, crowd, echo_image, export_model, zoo
from toolkit.engine import build_worker, making, run
from toolkit.package.manifest import ProfileGoal
from toolkit.runtime.backends import trt_library

needs_rtx = pytest.mark.skipif("tensorrt-rtx" not in trt_library.installed(), reason="needs TensorRT-RTX")


def _compile_unguarded(job, progress):
    build_worker.guard_transposes = lambda *_: []
    build_worker.compile_plan(job, progress)


@needs_rtx
@pytest.mark.no_gpu
@pytest.mark.parametrize(("model", "head"), [("Echo", "yolov8"), ("EchoTurner", "yolov8-obb")])
def test_only_an_unguarded_build_loses_a_transpose(model, head, tmp_path, monkeypatch):
    package = export_model(
        zoo(model), tmp_path / "a", None, ["fp16"], size=(256, 256), head=head, iou=ECHO_IOU, nms=True
    )
    unguarded = shutil.copytree(package.folder, tmp_path / "b")
    build_and_check(package, [1], monkeypatch)
    monkeypatch.setattr(making, "compile_plan", _compile_unguarded)
    engine, _ = run.build_engine(unguarded, "fp16", [1])
    assert lost_transposes(unguarded / engine.plan.file)


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize(("model", "head"), [("Spots", "yolov8"), ("TurnedSpots", "yolov8-obb")])
def test_nms_over_1024_candidates_needs_no_guard(model, head, tmp_path, monkeypatch):
    package = export_model(zoo(model), tmp_path, None, ["fp16"], size=(40, 40), head=head, nms=True)
    build_and_check(package, [1, 3], monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("profiles", [1, 3])
def test_a_crowd_gets_greedy_nms_at_each_size(echo_with_nms, tmp_path, profiles):
    folder = shutil.copytree(echo_with_nms, tmp_path / "echo")
    run.build_engine(folder, "fp32", [1, 2, 3], demand=ProfileGoal(max_profiles=profiles))
    with toolkit.load(folder, "trt") as detector:
        for size in 1, 2, 3:
            for seed, found in enumerate(detector([echo_image(crowd(seed)) for seed in range(size)], 0)):
                assert_greedy(found, crowd(seed))
