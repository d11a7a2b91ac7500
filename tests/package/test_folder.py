"""A package stays usable whatever happens to the command that is changing it."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import toolkit
from tests.support import assert_finds, python, scene
from toolkit.measure.jobs import RowJob
from toolkit.package.folder import editing, open_package

# Adds a line to each graph's file, which ONNX reads as a note, and drops the PyTorch copy.
WRITER = """
import os, resource, sys
from pathlib import Path
from toolkit.package.folder import commit, describe, editing, open_package

folder, trouble, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])

def count(event, arguments):
    global steps
    if event in ("os.rename", "os.remove", "os.rmdir") and (steps := steps - 1) < 0:
        os._exit(9)

if trouble == "kill":
    sys.addaudithook(count)
if trouble == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (steps, steps))
for _ in range(steps if trouble == "repeat" else 1):
    with editing(folder) as staging:
        manifest, graphs = open_package(folder).manifest, {}
        for precision, graph in manifest.variants[0].graphs.items():
            path = staging / graph.onnx.file
            path.write_bytes((folder / path.name).read_bytes() + b"\\x32\\x01x")
            graphs[precision] = graph.model_copy(update={"onnx": describe(path)})
        variant = manifest.variants[0].model_copy(update={"graphs": graphs, "torch": None})
        commit(folder, manifest.with_variants([variant]), staging)
"""


def write(package, trouble, steps):
    return python("-c", WRITER, package, trouble, steps)


def assert_usable(folder):
    package = open_package(folder)
    assert not any(map(package.damage, package.manifest.artifacts()))
    with toolkit.load(folder, "ort", device="cpu", max_batch=1) as detector:
        assert_finds(detector([scene(0).pixels])[0], scene(0))


def files(folder):
    return {path.name for path in folder.iterdir()} - {".wtk.lock"}


def test_a_kill_at_any_step_leaves_the_old_package_or_the_new(package):
    sizes = [open_package(package).manifest.variants[0].graphs["fp32"].onnx.bytes]
    for steps in range(40):
        writer = write(package, "kill", steps)
        writer.communicate()
        assert_usable(package)
        sizes.append(open_package(package).manifest.variants[0].graphs["fp32"].onnx.bytes)
        if writer.returncode == 0:
            break
    assert writer.returncode == 0 and sizes[1] == sizes[0] < sizes[-2]
    assert files(package) == {
        "manifest.json",
        *(each.file for each in open_package(package).manifest.artifacts()),
    }


def test_a_write_that_finds_no_room_changes_nothing(package):
    before = files(package), open_package(package)
    assert "OSError" in write(package, "full", 1000).communicate()[1]
    assert (files(package), open_package(package)) == before
    assert_usable(package)


def test_a_first_writer_that_fails_leaves_no_trace_and_does_not_stop_the_next(tmp_path):
    def second():
        with editing(tmp_path / "new") as staging:
            return staging.is_dir()

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), editing(tmp_path / "new"):
            waiting = pool.submit(second)
            assert not wait([waiting], 0.3).done
            raise KeyError
        assert waiting.result()
    assert not list(tmp_path.glob("new/*"))


def test_a_worker_refuses_a_package_that_was_exported_again(package):
    row = {"backend": "ort", "precision": "fp32", "mode": "tuned", "device": "cpu"}
    job = RowJob(folder=package, row=row, batches=[1], onnx_sha256=open_package(package).manifest.onnx_sha256)
    job.open()
    write(package, "repeat", 1).communicate()
    with pytest.raises(toolkit.BadInput, match="exported again"):
        job.open()


def test_two_writers_lose_no_change_and_a_reader_keeps_loading(package):
    before = open_package(package).manifest.variants[0].graphs["fp32"].onnx.bytes
    writers = [write(package, "repeat", 15) for _ in range(2)]
    while any(writer.poll() is None for writer in writers):
        toolkit.load(package, "ort", device="cpu", max_batch=1).close()
    assert [(writer.communicate()[0], writer.returncode) for writer in writers] == [("", 0)] * 2
    assert open_package(package).manifest.variants[0].graphs["fp32"].onnx.bytes == before + 30 * 3
    assert_usable(package)
