import json
import shutil

import pytest

from tests.support import python, wtk
from toolkit.compare.resuming import resumable
from toolkit.engine.run import build_engine
from toolkit.package.folder import open_package
from toolkit.records.reader import read_report, save

FLAGS = ["--device", "cpu", "--batch", "1", "--quick", "--backends", "ort", "--modes", "tuned"]
FLAGS += ["--pictures", "4"]


@pytest.fixture(scope="module")
def measured_once(tiny, scenes, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("resumed") / "tiny")
    _, err = python("-m", "toolkit", "compare", folder, "--images", scenes, *FLAGS, "--resume").communicate()
    assert "to resume, so everything is measured" in err
    return folder


@pytest.fixture
def folder(measured_once, tmp_path):
    return shutil.copytree(measured_once, tmp_path / "copy")


def test_a_finished_run_is_not_measured_again(folder, scenes):
    before = read_report(folder)
    result = wtk("compare", folder, "--images", scenes, *FLAGS, "--resume")
    assert result.exit_code == 0 and "Resuming with 1 configuration of 1" in result.stderr
    assert read_report(folder).rows == before.rows and read_report(folder).pictures == before.pictures != ()
    wtk("compare", folder, "--images", scenes, *FLAGS, "--resume", "--pictures", 0)
    assert not read_report(folder).pictures and "--pictures" not in read_report(folder).command


def test_an_image_that_was_replaced_under_its_name_is_noticed(folder, scenes, tmp_path):
    images, before = shutil.copytree(scenes, tmp_path / "images"), read_report(folder)
    shutil.copy(images / "0.png", images / "5.png")
    result = wtk("compare", folder, "--images", images, *FLAGS, "--resume")
    assert ": the images." in result.stderr and read_report(folder).rows != before.rows


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("model", {"onnx_sha256": {"fp32": "0"}}, "the model (onnx sha256)"),
        ("inputs", {"annotations_sha256": "0"}, "the annotations"),
        ("settings", {"threshold": 0.4, "batches": (1, 2)}, "the settings (batches, threshold)"),
        ("environment", {"versions": {"numpy": "9"}}, "the machine (versions)"),
    ],
)
def test_any_difference_is_named_and_nothing_is_reused(folder, caplog, part, change, named):
    old, arguments = read_report(folder), (open_package(folder), [read_report(folder).measured[0].key])
    assert len(resumable(folder / "report.json", old, *arguments).rows) == 1
    new = old.model_copy(update={part: getattr(old, part).model_copy(update=change)})
    assert resumable(folder / "report.json", new, *arguments) is None and named in caplog.text


def test_a_damaged_report_is_not_resumed(folder, caplog):
    new, content = read_report(folder), json.loads((folder / "report.json").read_text())
    content["rows"][0]["batches"] = []
    (folder / "report.json").write_text(json.dumps(content))
    assert (
        resumable(folder / "report.json", new, open_package(folder), []) is None and "damaged" in caplog.text
    )


@pytest.mark.slow
@pytest.mark.tensorrt
def test_a_row_is_reused_only_with_the_engine_that_it_ran(folder):
    report, (engine, _) = read_report(folder), build_engine(folder, "fp32", [1])
    row = report.measured[0].model_copy(update={"backend": "trt", "engines_sha256": (engine.plan.sha256,)})
    save(folder / "report.json", report.model_copy(update={"rows": (row,)}))

    def kept():
        return resumable(folder / "report.json", report, open_package(folder), [row.key]).rows

    assert kept() == (row,)
    build_engine(folder, "fp32", [1, 2])
    assert kept() == ()


def test_a_row_that_was_cut_short_is_not_kept_without_the_row_that_beat_it(folder):
    report = read_report(folder)
    (leader,) = report.measured
    beaten = leader.model_copy(update={"backend": "torch", "cut_short": (1,), "beaten_by": leader.key})
    save(folder / "report.json", report.model_copy(update={"rows": (leader, beaten)}))
    for wanted, kept in ([leader, beaten], 2), ([beaten], 0):
        earlier = resumable(folder / "report.json", report, open_package(folder), [row.key for row in wanted])
        assert len(earlier.rows) == kept
