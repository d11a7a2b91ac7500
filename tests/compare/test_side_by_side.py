"""What overlaps on a GPU host with cores to spare. Here it is made to overlap on the CPU."""

import time
from itertools import pairwise

import psutil
import pytest

from tests.support import assert_gone
from toolkit.compare import measuring, run
from toolkit.compare.preparation import Engines, Room
from toolkit.compare.rows import Request, to_measure
from toolkit.errors import BadInput
from toolkit.measure.timeline import Timeline
from toolkit.package.folder import open_package
from toolkit.package.literals import BACKENDS, MODES, PRECISIONS
from toolkit.package.precisions import DEFAULTS
from toolkit.records.schema import RowKey
from toolkit.system.progress import silent


@pytest.fixture
def reports(package, scenes, monkeypatch):
    monkeypatch.setattr(run, "find_room", lambda request: Room(4, beside_rows=True))
    request = Request((1,), "cpu", ["ort"], ["fp32", "fp16"], scenes, quick=True)
    return run.compare(open_package(package), request, package / "report.json")


def test_the_next_worker_starts_early_but_no_two_have_their_turn_at_once(reports, monkeypatch):
    real, spans = measuring.run_worker, []

    def watched(work, job, progress, patience_s, env, answer):
        if (job.row.precision, job.row.mode) == ("fp16", "tuned"):
            raise BadInput("It fails while the row before is running.")
        times = [time.monotonic()]
        result = real(
            work, job, progress, patience_s, env, lambda: (answer(), times.append(time.monotonic()))[0]
        )
        spans.append([*times, time.monotonic()])
        return result

    monkeypatch.setattr(measuring, "run_worker", watched)
    *_, report = reports
    assert [row.accuracy.matched for row in report.measured] == [1, 1, 1]
    assert all(before[2] <= after[1] for before, after in pairwise(spans))
    assert spans[2][0] < spans[1][2]
    last = next(row for row in report.measured if row.name == "ort fp16 plain")
    assert last.cold.ready_s < spans[2][2] - spans[2][0]


def test_leaving_early_ends_the_workers_that_had_begun(reports):
    before = set(psutil.Process().children())
    next(reports)
    workers = set(psutil.Process().children()) - before
    reports.close()
    assert workers
    assert_gone(workers)


@pytest.mark.slow
@pytest.mark.tensorrt
def test_engines_are_built_together_and_one_failure_costs_only_its_row(package):
    (package / "baseline.fp16.engine").write_text("mine")
    rows = [RowKey(backend="trt", precision=p, mode=m, device="cuda") for m in MODES for p in DEFAULTS]
    engines = Engines(package, Request((1, 2, 3), "cuda"), timeline := Timeline())
    if not engines.shareable(rows, 4):
        pytest.skip("needs TensorRT-RTX")
    engines.build_together(rows, 4, silent)
    manifest = open_package(package).manifest
    assert len(manifest.engines) == 3 and not any(map(open_package(package).damage, manifest.artifacts()))
    assert max(step.start_s for step in timeline.steps) < min(step.end_s for step in timeline.steps)
    for row in rows:
        if row.name == "trt fp16 plain":
            with pytest.raises(BadInput, match="baseline"):
                engines.of(row, silent)
        else:
            assert engines.of(row, silent) == [manifest.engine(row.precision, row.mode)]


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
