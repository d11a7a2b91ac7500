import psutil
import pytest

from tests.support import ROOT, assert_gone
from tests.system import jobs
from toolkit.errors import BadInput
from toolkit.system.subprocesses import WorkerFailed, run_worker


def run(name, job=None, **options):
    return run_worker(getattr(jobs, name), job or {}, env={"PYTHONPATH": str(ROOT)}, **options)


def test_results_and_progress_get_past_a_librarys_printing():
    seen = []
    assert run("echo", {"value": ["é", 1]}, progress=lambda *step: seen.append(step)) == ["é", 1]
    assert seen == [("halfway", 0.5)]


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("crash", WorkerFailed, r"crashed \(SIGABRT\) while loading.*last words"),
        ("killed", WorkerFailed, "most likely out of memory"),
        ("exhaust", WorkerFailed, "^out of memory .*2.00 GiB"),
        ("refuse", BadInput, r"^Cause\. Remedy\.$"),
    ],
)
def test_a_failure_comes_back_with_its_reason(name, kind, reason):
    with pytest.raises(kind, match=reason):
        run(name)


def test_a_hung_worker_is_stopped_with_its_children():
    processes = []
    with pytest.raises(WorkerFailed, match="hung: no progress for 3 s"):
        run(
            "hang",
            patience_s=3,
            progress=lambda pids, _: processes.extend(psutil.Process(int(p)) for p in pids.split()),
        )
    assert len(processes) == 2
    assert_gone(processes)
