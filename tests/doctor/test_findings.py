"""Naming the problems of described machines."""

import pytest

from tests.support import ROOT
from toolkit.analysis.assessment import open_report
from toolkit.doctor.findings import assess
from toolkit.doctor.schema import Cache, Checkup, FirstInference

MACHINE = open_report(ROOT / "tests/records/yolov5s-h100.json").environment
RAN = {"device": "cuda", "status": "ok", "cuda": "13.0"}
TRIALS = {
    "torch": {"library": "torch", "version": "2.11", "architectures": ["sm_60", "sm_80", "sm_90"]},
    "ort": {"library": "onnxruntime", "version": "1.32"},
    "trt": {"library": "tensorrt", "version": "11.0"},
}


def check(gpu=None, versions=None, variables=None, writable=True, **trials):
    machine = {"gpu": MACHINE.gpu.model_copy(update=gpu), "versions": versions or {}}
    return assess(
        Checkup(
            created="",
            complete=True,
            environment=MACHINE.model_copy(update=machine),
            variables=variables or {},
            cache=Cache(path="/cache", writable=writable, used_mb=0),
            trials=[
                FirstInference(backend=name, **RAN | TRIALS[name] | trials.get(name, {})) for name in TRIALS
            ],
        )
    )


@pytest.mark.parametrize("capability", ["8.0", "8.9", "9.0"])
def test_a_sound_machine_has_no_finding(capability):
    result = check({"compute_capability": capability}, torch={"fp16_speedup": 8}, trt={"compiled_mb": 20})
    assert result.passed and result.findings == ()


@pytest.mark.parametrize(
    ("machine", "title", "remedy"),
    [
        ({"torch": {"architectures": ["sm_75", "compute_75"]}}, "driver compiles them", "capability 9.0"),
        ({"torch": {"architectures": ["sm_100", "compute_120"]}}, "cannot run there", "capability 9.0"),
        ({"ort": {"compiled_mb": 300}}, "onnxruntime has no kernels", "lasting disk"),
        ({"variables": {"CUDA_FORCE_PTX_JIT": "1"}}, "ignore ready-made kernels", "Unset CUDA_FORCE_PTX_JIT"),
        ({"variables": {"CUDA_CACHE_DISABLE": "1"}}, "cache is disabled", "Unset CUDA_CACHE_DISABLE"),
        ({"variables": {"CUDA_CACHE_MAXSIZE": "1024"}}, "too small", "CUDA_CACHE_MAXSIZE="),
        ({"writable": False}, "not writable", "CUDA_CACHE_PATH"),
        (
            {"versions": {"onnxruntime": "1", "onnxruntime-gpu": "1"}, "ort": {"cuda": None}},
            "Both",
            "uninstall",
        ),
        ({"torch": {"cuda": None}}, "for the CPU alone", "CUDA build"),
        ({"torch": {"cuda": "12.8"}}, "different CUDA major versions", "CUDA 13 build"),
        ({"gpu": {"cuda": "12.4"}}, "driver is too old", "Upgrade the driver"),
        ({"ort": {"status": "failed", "reason": "crashed"}}, "cannot run a tiny network", "--verbose"),
    ],
)
def test_each_problem_is_named_alone_with_its_fix(machine, title, remedy):
    result = check(**machine)
    [finding] = result.findings
    assert title in finding.title and remedy in finding.remedy and not result.passed


def test_an_old_gpu_has_no_tensorrt_and_slow_fp16():
    assert [each.kind for each in check({"compute_capability": "6.1"}).findings] == [
        "tensorrt-support",
        "fp16",
    ]


def test_what_is_unsupported_but_ran_is_said_and_does_not_fail():
    result = check(trt={"library": "tensorrt-rtx"})
    assert result.passed and "ran all the same" in result.findings[0].evidence[-1]


def test_a_missing_copier_is_said_and_does_not_fail():
    result = assess(check().model_copy(update={"has_copier": False}))
    assert result.passed and "C compiler" in result.findings[0].remedy
