"""What may overlap in a comparison, and what is measured how often."""

import threading

import pytest

from toolkit.compare import measuring, run
from toolkit.compare.preparation import EngineSupply
from toolkit.compare.protocol import DEFAULT, THOROUGH
from toolkit.compare.rows import Request, Scope, glance_scope, to_measure
from toolkit.errors import BadInput
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import open_package
from toolkit.package.literals import BACKENDS, MODES, PRECISIONS
from toolkit.package.precisions import DEFAULTS
from toolkit.records.schema import RowKey
from toolkit.system.progress import silent


def starts(package, scenes, monkeypatch, protocol, backends=("ort",)):
    """Each worker that a comparison starts for its rows."""
    real, started = measuring.run_worker, []

    def watched(work, job, *options):
        # On the caller's thread, so that neither another row nor the report's work goes on meanwhile.
        assert threading.current_thread() is caller
        started.append((job.row.name, work.__name__, job.batches))
        return real(work, job, *options)

    caller = threading.current_thread()
    monkeypatch.setattr(measuring, "run_worker", watched)
    request = Request((1, 2, 3), "cpu", backends, ["fp32"], scenes, protocol=protocol)
    *_, report = run.compare(open_package(package), request, package / "report.json")
    assert [row.accuracy.matched for row in report.measured] == [1] * len(report.measured)
    return started


def test_a_configuration_that_cannot_win_starts_once(package, scenes, monkeypatch):
    assert starts(package, scenes, monkeypatch, DEFAULT) == [
        ("ort fp32 tuned", "measure_start", (1, 2, 3)),
        ("ort fp32 tuned", "measure_row", (1, 2, 3)),
        ("ort fp32 plain", "measure_row", (1, 3)),
    ]


@pytest.mark.slow
def test_thorough_measures_every_configuration_alike(package, scenes, monkeypatch):
    works = [each[1:] for each in starts(package, scenes, monkeypatch, THOROUGH)]
    assert works == [("measure_start", (1, 2, 3)), ("measure_row", (1, 2, 3))] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_beaten", "batches"), [(True, [(1, 3)]), (False, [(1, 3), (1, 2, 3), (1, 2, 3)])]
)
def test_a_rival_is_measured_whole_only_if_a_glance_leaves_it_a_chance(
    package, scenes, monkeypatch, is_beaten, batches
):
    monkeypatch.setattr(measuring, "beats", lambda *_: is_beaten)
    started = starts(package, scenes, monkeypatch, DEFAULT, ("ort", "torch"))
    assert [sizes for name, _, sizes in started if name == "torch fp32 tuned"] == batches


@pytest.mark.slow
@pytest.mark.tensorrt
def test_engines_are_built_together_and_one_failure_costs_only_its_row(package, tmp_path):
    (package / "baseline.fp16.engine").write_text("mine")
    rows = [RowKey(backend="trt", precision=p, mode=m, device="cuda") for m in MODES for p in DEFAULTS]
    needs = [(row, Scope((1, 2, 3))) for row in rows]
    engines = EngineSupply(package, tmp_path, Request((1, 2, 3), "cuda"), timeline := Timeline())
    if not engines.shareable(needs, 4):
        pytest.skip("needs TensorRT-RTX")
    engines.build_together(needs, 4, silent)
    opened = open_package(package)
    (variant,) = opened.manifest.variants
    assert len(variant.engines) == 3 and not any(map(opened.damage, opened.manifest.artifacts()))
    assert max(step.start_s for step in timeline.steps) < min(step.end_s for step in timeline.steps)
    for row, scope in needs:
        if row.name == "trt fp16 plain":
            with pytest.raises(BadInput, match="baseline"):
                engines.of((row, scope), silent)
        else:
            (built,) = engines.of((row, scope), silent)
            assert built.engine == variant.engine(row.precision, row.mode)


@pytest.mark.slow
@pytest.mark.tensorrt
def test_a_glance_builds_a_small_engine_and_keeps_it_out_of_the_package(two_sizes, tmp_path):
    request, before = Request(tuple(range(1, 9)), "cuda"), open_package(two_sizes)
    need = RowKey(backend="trt", precision="fp32", mode="tuned", device="cuda"), glance_scope(request, (2, 4))
    (built,) = EngineSupply(two_sizes, tmp_path, request, Timeline()).of(need, silent)
    assert [(each.min, each.max) for each in built.engine.profiles] == [(1, 1), (8, 8)]
    assert (built.aside / "model.160x96.fp32.engine").exists()
    assert open_package(two_sizes) == before and not list(two_sizes.glob("*.engine"))


def test_on_a_gpu_tensorrt_in_fp16_is_first_then_its_int8_and_plain_rows_are_last():
    keys = [
        RowKey(backend=b, precision=p, mode=m, device="cuda")
        for b in BACKENDS
        for p in PRECISIONS
        for m in MODES
    ]
    names = [key.name for key in to_measure(dict.fromkeys(keys), Request((1,), "cuda"))]
    assert names[:4] == ["trt fp16 tuned", "trt int8 tuned", "trt fp32 tuned", "torch fp16 tuned"]
    assert [name.split()[-1] for name in names] == ["tuned"] * 9 + ["plain"] * 9
