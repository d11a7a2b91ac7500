import pytest

from toolkit import BadInput
from toolkit.cli.common.deployment import resolve
from toolkit.deployment.profile import shipped
from toolkit.records.schema import Budgets


def profile(folder, text, **flags):
    (folder / "mine.yaml").write_text(text)
    return resolve(str(folder / "mine.yaml"), **flags)


def test_a_profile_states_a_deployment_and_flags_override_it(tmp_path):
    text = "batch: [1-2, 8]\nsize: 384x640\nprecision: FP16\nP99: 0.01 s\ncold_start: 2m\nmax-memory: 1.5GB\n"
    wanted = profile(tmp_path, text + "min-matched: 99%\nmax-map-drop: 0")
    assert (wanted.batches, *wanted.sizes, wanted.precisions) == ((1, 2, 8), (384, 640), ("fp16",))
    assert wanted.budgets == Budgets(p99_ms=10, cold_start_s=120, memory_mb=1536)
    assert (wanted.min_matched, wanted.max_map_drop) == (0.99, 0)
    assert profile(tmp_path, text, p99="500us").budgets == Budgets(
        p99_ms=0.5, cold_start_s=120, memory_mb=1536
    )


def test_traffic_is_found_beside_the_profile_and_batch_replaces_it(tmp_path):
    (tmp_path / "calls.log").write_text("2\n2\n5\n")
    wanted = profile(tmp_path, "traffic: calls.log")
    assert (wanted.traffic.counts, wanted.batches) == ({2: 2, 5: 1}, (2, 5))
    assert profile(tmp_path, "traffic: calls.log", batch="1").traffic is None
    with pytest.raises(BadInput, match="has batch 5, outside the sizes 1-4"):
        resolve(None, batch="1-4", traffic=tmp_path / "calls.log")


def test_the_shipped_profiles_open_by_name():
    largest = {name: resolve(name).batches[-1] for name in shipped()}
    assert largest == {"single-camera": 1, "batching-server": 8, "offline": 32}
    with pytest.raises(BadInput, match="batching-server, offline, single-camera"):
        resolve("camera")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch: 1\ncold-strat: 5s", "line 2: 'cold-strat' is not a key. The nearest is 'cold-start'"),
        ("precisions: fp16", "The nearest is 'precision'"),
        ("p99: 10", "line 1: p99 '10' is not a time"),
        ("p99:", "p99 needs one value"),
        ("max-memory: 0GB", "not an amount of memory"),
        ("min-matched: 99", "not a share"),
        ("batch: 8-1", "line 1: batch has the range 8-1"),
        ("max-profiles: 0", "out of range"),
        ("p99: 1ms\np99: 2ms", "given twice"),
        ("traffic: {1: lots}", "the count 'lots'"),
        ("traffic: absent.log", "does not exist"),
        ("batch: &a [*a]", "needs one value"),
        ("batch: [1", "is not YAML"),
        ("# nothing", "holds no settings"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        profile(tmp_path, text)
