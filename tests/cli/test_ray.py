"""wtk compare --ray, on real Ray nodes on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import toolkit
from tests.support import python, wtk
from toolkit.compare.ray.cluster import Node, private_head, tell_apart

pytest.importorskip("ray")

NODES = """
import time
from ray.cluster_utils import Cluster

cluster, soon = Cluster(), {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
cluster.add_node(resources={"accelerator_type:A": 1}, include_dashboard=False, _system_config=soon)
second = cluster.add_node(resources={"accelerator_type:B": 1})
print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
time.sleep(600)
"""
SMALL = ("--batch", "1", "--quick", "--precision", "fp32")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill(pid):
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def cluster(monkeypatch):
    """The address of two nodes, each of a type of its own, and the second node's process."""
    home = Path(tempfile.mkdtemp())  # short, since Ray puts sockets in it
    monkeypatch.setenv("RAY_TMPDIR", str(home))
    for name, value in private_head(home).items():
        monkeypatch.setenv(name, value)
    nodes = subprocess.Popen([sys.executable, "-c", NODES], stdout=subprocess.PIPE, text=True, cwd=home)
    try:
        address, second = nodes.stdout.readline().split()
        yield address, int(second)
    finally:
        kill(nodes.pid)
        nodes.communicate()
        shutil.rmtree(home, ignore_errors=True)


@pytest.mark.slow
def test_a_killed_node_costs_only_its_own_rows_and_the_rest_are_priced(cluster, package, scenes):
    address, doomed = cluster
    options = ("--ray", address, "--device", "cpu", "--backends", "ort", "--price", "a=2", "--price", "B=1")
    # Relative names, which mean nothing on the nodes.
    (package.parent / "photos").symlink_to(scenes)
    process = python(
        "-m", "toolkit", "compare", package.name, "--images", "photos", *SMALL, *options, cwd=package.parent
    )
    assert any("B, ort fp32 tuned:" in line for line in process.stderr)
    kill(doomed)
    out, err = process.communicate()
    report = json.loads((package / "report.json").read_text())
    rows = {(row["machine"], row["mode"]): row for row in report["rows"]}
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "failed", "ok"], err
    assert process.returncode == 1 and report["complete"] and "lost" in rows["B", "plain"]["reason"]
    best = rows["A", "tuned"]
    assert (best["accuracy"]["matched"], best["accuracy"]["paired"]) == (1, 12)
    assert best["dollars_per_million"] == pytest.approx(2e6 / 3600 / best["batches"][0]["images_per_s"], 1e-3)
    assert rows["B", "tuned"]["dollars_per_million"] and report["purchase"] in " ".join(out.split())
    assert "is the cheapest" in report["purchase"]
    assert "A million images" in (package / "report.html").read_text()
    assert json.loads(wtk("report", package, "--json").stdout)["purchase"] == report["purchase"]
    assert toolkit.load(package, device="cpu", max_batch=1).backend == "ort"


def test_an_address_where_nothing_answers_is_refused_at_once(package):
    result = wtk("compare", package, "--ray", f"127.0.0.1:{free_port()}")
    assert result.exit_code == 3 and "Nothing answers" in result.stderr


@pytest.mark.parametrize(
    ("backend", "device"), [("ort", "cpu"), pytest.param("trt", "cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.slow
def test_a_local_cluster_builds_and_measures_on_its_own_copy(package, scenes, backend, device):
    options = ("--ray", "local", "--backends", backend, "--device", device, "--modes", "tuned", "--json")
    options += ("--rate", "20", "--p99", "10s")  # a busy machine may send late
    process = python("-m", "toolkit", "compare", package, "--images", scenes, *SMALL, *options)
    out, err = process.communicate()
    assert process.returncode == 0, err
    [row] = json.loads(out)["rows"]
    assert (row["status"], row["device"], row["accuracy"]["paired"]) == ("ok", device, 12)
    assert not list(package.glob("*.engine"))
    assert [(load["rate"], load["refused"]) for load in row["load"]] == [(20, 0)]


def test_cards_that_ray_gives_one_type_are_measured_apart():
    cards = {
        "a": ("NVIDIA H100 PCIe", 81559),
        "b": ("NVIDIA H100 80GB HBM3", 81559),
        "c": ("NVIDIA L4", 23034),
        "d": ("NVIDIA L4", 23034),
    }
    nodes = [Node(name, card[0].split()[1], 1, 8, True) for name, card in cards.items()]
    assert [(node.kind, node.is_typed) for node in tell_apart(nodes, cards)] == [
        ("H100 PCIe (80 GB)", False),
        ("H100 80GB HBM3 (80 GB)", False),
        ("L4", True),
        ("L4", True),
    ]


@pytest.mark.slow
def test_a_local_clusters_workers_run_at_the_users_own_priority():
    code = """
import os
from toolkit.compare.ray import cluster
with cluster.connected("local"):
    import ray
    nice = ray.get(ray.remote(lambda: os.nice(0)).remote())
    cluster._card(cluster.live_nodes()[0].id)
print(nice - os.nice(0))
"""
    out, err = python("-c", code).communicate()
    assert out.strip() == "0", err
