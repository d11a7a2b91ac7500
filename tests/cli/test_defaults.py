"""Answers that a comparison with no flags must not give."""

import json
import re
import shutil

import pytest
import torch

from tests.support import SIZE, TINY, wtk
from toolkit.package.manifest import Recipe
from toolkit.records.reader import read_report
from toolkit.sources.loading import load_source

SMALL = "--device", "cpu", "--batch", "1", "--quick", "--backends", "ort", "--modes", "tuned"


def said(result):
    return " ".join(result.output.split())


@pytest.fixture(scope="module")
def compared(tiny, scenes, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("defaults") / "tiny")
    return folder, wtk("compare", folder, "--images", scenes, *SMALL)


def test_a_model_that_scores_nothing_is_not_recommended(package, scenes, tmp_path):
    for seed in range(6):
        (tmp_path / f"{seed}.txt").write_text("0 0.5 0.5 0.02 0.02")
    result = wtk("compare", package, "--images", scenes, "--annotations", tmp_path, *SMALL)
    verdict = read_report(package).verdict
    assert result.exit_code == 1 and verdict.recommended is None and not verdict.ranking
    assert "Deploy" not in result.output and "under 1 mAP" in said(result) and "--mean" in verdict.reason


def test_the_table_and_the_verdict_give_one_throughput(compared):
    folder, result = compared
    (row,) = read_report(folder).measured
    (stated,) = re.findall(r"at batch 1: ([\d,.]+) images/s", " ".join(result.stdout.split()))
    line = next(line for line in result.stdout.splitlines() if line.startswith("ort fp32 tuned"))
    assert line.split()[6] == stated and "Mixed" not in result.stdout
    assert row.mixed.images_per_s == row.batches[0].images_per_s


def test_a_report_does_not_repeat_its_verdict_after_another_export(compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "copy")
    kept = shutil.copy(folder / "report.json", folder / "last-week.json")
    assert "Deploy ort" in wtk("report", folder).stdout
    assert (folder / "report.html").exists()
    assert wtk("export", TINY, "-o", folder, "--size", SIZE, "--iou", 0.6).exit_code == 0
    assert not (folder / "report.html").exists()
    for target in folder, folder / "report.json":
        result = wtk("report", target)
        assert "Deploy" not in result.stdout and "exported again" in said(result)
    assert json.loads(wtk("report", folder, "--json").stdout)["reports"][0]["verdict"]["recommended"] is None
    assert wtk("report", folder, "--baseline", kept).exit_code == 1
    assert "Deploy ort" in wtk("report", kept).stdout


@pytest.mark.slow
def test_an_fp16_graph_is_not_its_own_reference_nor_recommended_on_the_cpu(tmp_path, scenes):
    model, path = load_source(Recipe(model=TINY)).module, tmp_path / "net.onnx"
    torch.onnx.export(model, (torch.rand(1, 3, SIZE, SIZE),), path, dynamo=False)
    flags = "--precision", "fp16", "--images", scenes, *SMALL
    result = wtk("compare", path, "-o", tmp_path / "out", *flags)
    report = read_report(tmp_path / "out")
    assert report.inputs.reference == "net.onnx in ONNX Runtime on the CPU"
    assert report.measured[0].accuracy is None and not (report.verdict.recommended or report.verdict.ranking)
    assert "FP16 mostly runs in FP32" in said(result) and "100.0%" not in result.stdout
    path.unlink()
    assert "has no FP32 graph" in said(wtk("compare", tmp_path / "out", *flags))
    assert read_report(tmp_path / "out").inputs.reference == "no reference"
