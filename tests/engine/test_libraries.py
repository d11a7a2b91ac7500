"""What differs with `tensorrt`, which builds only on a GPU. A stand-in does its build here."""

import json
import shutil

import pytest

import toolkit
from tests.support import ROOT, wtk
from toolkit.engine import making
from toolkit.engine.run import build_engine
from toolkit.package.folder import describe, open_package
from toolkit.package.manifest import Gpu, TensorSpec
from toolkit.runtime.backends import trt_library
from toolkit.runtime.backends.trt_library import TensorRT
from toolkit.runtime.engines import BUILDER, staleness

T4 = Gpu(name="Tesla T4", compute_capability="7.5", memory_mb=15000, cuda="13.0", uuid="GPU-0")


def library(name, version):
    return TensorRT(name, version, None, None, [])


@pytest.fixture
def builds(monkeypatch):
    """Each job, with the timings that it was given."""
    seen = []

    def run_worker(work, job, *_):
        if work is not making.compile_plan:
            return job.package.manifest.variants[0].engines[0]
        earlier = job.earlier_cache.read_text() if job.earlier_cache else ""
        seen.append((job, earlier))
        job.plan.write_text("plan")
        job.cache.write_text(f"{earlier}+")

    monkeypatch.setattr(making, "run_worker", run_worker)
    monkeypatch.setattr(making, "probe", lambda: (T4, ""))
    monkeypatch.setattr(trt_library, "choose", lambda *_: "tensorrt")
    monkeypatch.setattr(trt_library, "import_library", lambda name: library(name, "11.0.0"))
    return seen


def test_it_gets_three_profiles_an_estimate_first_and_one_timing_cache(two_sizes, tmp_path, builds):
    folder = shutil.copytree(two_sizes, tmp_path / "two")
    result = wtk("build-engine", folder, "--precision", "fp32,fp16")
    assert result.stderr.startswith("tensorrt times kernels") and "12 will take about 24 min" in result.stderr
    assert [earlier for _, earlier in builds] == ["", "+", "++", "+++"]
    for job, _ in builds:
        assert len(job.profiles) == 3 and (job.profiles[0].max, job.profiles[-1].max) == (1, 8)
    assert [path.name for path in folder.glob("*.timing")] == ["model.timing"]
    assert "times kernels" not in wtk("build-engine", folder).stderr
    assert (
        wtk("build-engine", folder, "--max-profiles", 8).exit_code == 0 and len(builds[-1][0].profiles) == 8
    )


def test_timings_from_another_gpu_are_not_used(package, builds, monkeypatch):
    build_engine(package, "fp16", [1])
    monkeypatch.setattr(making, "probe", lambda: (T4.model_copy(update={"name": "L4"}), ""))
    build_engine(package, "fp16", [1])
    assert [earlier for _, earlier in builds] == ["", ""]


def test_a_release_with_a_known_fault_is_named():
    assert "D-FINE" in library("tensorrt", "10.14.1.48").known_fault(T4)
    assert "Turing" in library("tensorrt-rtx", "1.6.1").known_fault(T4)
    assert library("tensorrt", "10.13.2").known_fault(T4) is None


@pytest.fixture
def unguarded(tmp_path):
    """A stored package with a small NMS, and the record of an engine from before the guard."""
    folder = shutil.copytree(ROOT / "tests/formats/2/rotated", tmp_path / "old")
    (folder / "model.fp32.engine").write_text("plan")
    stored = json.loads((folder / "manifest.json").read_text())
    stored["engines"][0]["plan"] = describe(folder / "model.fp32.engine").model_dump()
    (folder / "manifest.json").write_text(json.dumps(stored))
    return open_package(folder)


@pytest.mark.tensorrt
def test_an_engine_from_the_builder_that_lost_a_transpose_is_refused_and_rebuilt(unguarded):
    with pytest.raises(toolkit.BadInput, match=r"is stale: its builder had a fault.*wtk build-engine"):
        toolkit.load(unguarded.folder, "trt")
    result = wtk("build-engine", unguarded.folder)
    assert "building it again" in result.stderr and "Built" in result.stdout
    assert open_package(unguarded.folder).manifest.engines("fp32")[0].builder == BUILDER


def test_an_old_engine_that_the_fault_cannot_reach_stays(unguarded):
    (variant,) = unguarded.manifest.variants
    (engine,) = variant.engines
    assert staleness(unguarded, variant, engine)
    assert not staleness(unguarded, variant, engine.model_copy(update={"library": "tensorrt"}))
    large = variant.model_copy(
        update={"outputs": (TensorSpec(name="boxes", dtype="float32", shape=(1024, 4)),)}
    )
    assert not staleness(unguarded, large, engine)
