"""Files as each released format wrote them. They are never made again: every later release must open them."""

import json
import shutil

import numpy as np
import pytest

import toolkit
from tests.support import ROOT, wtk
from toolkit.accuracy.matching import Agreement, match_results
from toolkit.analysis.assessment import open_report
from toolkit.cli.common.deployment import resolve
from toolkit.package import formats
from toolkit.package.folder import commit, editing, open_package
from toolkit.records.reader import contest_of, earlier_report, read_report, read_saved, report_of


@pytest.fixture
def first(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/1", tmp_path / "1")


def assert_kept(stored, read):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, read[key])
    elif isinstance(stored, list):
        for old, new in zip(stored, read, strict=True):
            assert_kept(old, new)
    else:
        assert stored == read


def assert_manifest_kept(package):
    """Formats 1 and 2 have the first input size among the manifest's own keys, and in the recipe's."""
    stored, read = json.loads((package.folder / "manifest.json").read_text()), package.manifest
    assert stored.pop("format") in (1, 2) and read.format == 3
    first, *further = read.model_dump(mode="json")["variants"]
    size, *further_sizes = read.model_dump(mode="json")["recipe"]["sizes"] or [None]
    recipe = read.recipe.model_dump(mode="json") | {"size": size, "further_sizes": further_sizes}
    assert_kept(stored, read.model_dump(mode="json") | first | {"variants": further, "recipe": recipe})


def assert_report_kept(folder):
    stored, read = json.loads((folder / "report.json").read_text()), read_report(folder)
    assert stored.pop("format") in (1, 2) and read.format == 3
    assert stored["settings"].pop("quick") and read.settings.protocol == "quick"
    assert_kept(stored, read.model_dump(mode="json"))
    recommended = open_report(folder).verdict.recommended
    assert recommended.model_dump() == stored["verdict"]["recommended"]
    result = wtk("report", folder, "-o", folder / "page.html")
    assert result.exit_code == 0 and f"Deploy {recommended.name}" in result.stdout


@pytest.mark.parametrize("backend", [None, "ort", "torch"])
def test_the_package_opens_whole_and_runs(first, backend):
    package = open_package(first / "package")
    assert_manifest_kept(package)
    # The engine's record is kept without its file, which is large and fits one TensorRT release.
    assert [each.file for each in package.manifest.artifacts() if package.damage(each)] == [
        "model.fp16.engine"
    ]
    image = np.full((64, 64, 3), 114, np.uint8)
    image[16:40, 24:48] = (0, 255, 0)
    with toolkit.load(package.folder, backend, device="cpu") as detector:
        [found] = detector([image])
        assert [detector.labels[label] for label in found.labels] == ["green"]
        assert backend or detector.max_batch == 2  # the report's
    np.testing.assert_allclose(found.boxes, [[24, 16, 48, 40]], atol=3)


def test_the_format_2_package_opens_whole_and_runs(tmp_path):
    package = open_package(shutil.copytree(ROOT / "tests/formats/2/package", tmp_path / "package"))
    assert_manifest_kept(package)
    assert not any(map(package.damage, package.manifest.artifacts()))
    # A YOLOX. The image is wide, so a letterbox is padded; red and blue would swap if BGR were lost.
    image = np.full((96, 192, 3), 114, np.uint8)
    image[8:56, 16:64], image[40:88, 120:168] = (255, 0, 0), (0, 0, 255)
    with toolkit.load(package.folder, device="cpu", max_batch=1) as detector:
        [found] = detector([image])
    assert sorted(found.labels) == [0, 2]
    boxes = found.boxes[found.labels.argsort()]
    np.testing.assert_allclose(boxes, [[16, 8, 64, 56], [120, 40, 168, 88]], atol=3)


def test_the_format_2_package_of_two_sizes_opens_whole_and_runs(tmp_path):
    package = open_package(shutil.copytree(ROOT / "tests/formats/2/sizes", tmp_path / "package"))
    assert_manifest_kept(package)
    assert_report_kept(package.folder)
    assert not any(map(package.damage, package.manifest.artifacts()))
    image = np.full((48, 64, 3), 114, np.uint8)
    image[12:36, 28:52] = (0, 255, 0)
    with toolkit.load(package.folder, device="cpu", max_batch=1) as detector:
        wide, tall = detector([image, image.transpose(1, 0, 2)])
        assert detector.sizes == ((48, 64), (64, 48))
    np.testing.assert_allclose([*wide.boxes, *tall.boxes], [[28, 12, 52, 36], [12, 28, 36, 52]], atol=3)


@pytest.mark.parametrize("name", ["masks", "keypoints", "rotated", "int8"])
def test_the_format_2_packages_of_tasks_and_int8_open_whole_and_run(tmp_path, name):
    package = open_package(shutil.copytree(ROOT / "tests/formats/2" / name, tmp_path / name))
    assert_manifest_kept(package)
    if name != "rotated":
        assert_report_kept(package.folder)
    image = np.full((64, 64, 3), 114, np.uint8)
    image[16:40, 24:48] = (0, 255, 0)
    with toolkit.load(package.folder, device="cpu", precision="int8" if name == "int8" else None) as detector:
        [found] = detector([image])
    np.testing.assert_allclose(found.boxes, [[24, 16, 48, 40]], atol=3)
    if name == "masks":
        assert np.asarray(found.masks).sum() == pytest.approx(24 * 24, rel=0.1)
    elif name == "keypoints":
        np.testing.assert_allclose(found.keypoints[0, :, :2], [[24, 16], [36, 28]], atol=3)
        assert read_report(package.folder).measured[0].load[0].rate == 50
    elif name == "rotated":
        np.testing.assert_allclose(found.rotated[0, :4], [36, 28, 24, 24], atol=3)


@pytest.mark.parametrize("name", ["package", "fixed-batch"])
def test_the_format_3_packages_open_whole_and_run(tmp_path, name):
    package = open_package(shutil.copytree(ROOT / "tests/formats/3" / name, tmp_path / name))
    stored = json.loads((package.folder / "manifest.json").read_text())
    assert_kept(stored, package.manifest.model_dump(mode="json"))
    assert not any(map(package.damage, package.manifest.artifacts()))
    image = np.full((96, 96, 3), 114, np.uint8)
    image[16:48, 24:56] = (0, 255, 0)
    with toolkit.load(package.folder, device="cpu") as detector:
        results = detector([image] * 3)
        assert detector.max_batch == 2
    np.testing.assert_allclose([found.boxes for found in results], [[[24, 16, 56, 48]]] * 3, atol=3)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("package/report.json", "Use threshold=0.35"),
        ("candidates.json", "Deploy tiny-yolov8-96"),
        ("engine.json", "Your engine own.engine matches 100.0%"),
        ("tiles.json", "tile=(96, 96)"),
        ("cameras.json", "it holds 2 cameras"),
        ("cameras.json", "p99 is under load, and images/s is of warm calls"),
    ],
)
def test_the_format_3_reports_open_whole_and_are_drawn(tmp_path, name, said):
    path, stored = read_saved(ROOT / "tests/formats/3" / name)
    read = (contest_of if name == "candidates.json" else report_of)(path, stored)
    assert_kept(stored, read.model_dump(mode="json"))
    result = wtk("report", path, "-o", tmp_path / "page.html")
    assert result.exit_code == 0 and said in " ".join(result.stdout.split())


def test_the_profile_with_a_least_map_opens_whole():
    wanted = resolve(str(ROOT / "tests/formats/3/profile.yaml"))
    assert (wanted.batches, wanted.budgets.min_map, wanted.budgets.p99_ms) == ((1, 2), 40, 500)


def test_the_report_opens_whole_and_is_drawn(first):
    assert_report_kept(first / "package")


def test_a_changed_package_is_written_in_format_3_and_keeps_its_verdict(tmp_path, caplog):
    folder = shutil.copytree(ROOT / "tests/formats/2/sizes", tmp_path / "package")
    before = open_package(folder)
    with editing(folder) as staging:
        commit(folder, before.manifest, staging)
    stored = json.loads((folder / "manifest.json").read_text())
    assert stored["format"] == 3 and [each["canvas"]["height"] for each in stored["variants"]] == [48, 64]
    assert open_package(folder) == before and earlier_report(folder / "report.json", before)


def test_the_profile_opens_whole(first):
    wanted = resolve(str(first / "profile.yaml"))
    assert (wanted.batches, *wanted.sizes, wanted.precisions) == ((1, 2), (32, 32), ("fp32",))
    assert (wanted.traffic.counts, wanted.max_profiles) == ({1: 90, 2: 10}, 2)
    assert tuple(dict(wanted.budgets).values()) == (500, 60, 2048, None)
    assert (wanted.min_matched, wanted.max_map_drop) == (0.99, 0.3)


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("package/manifest.json", "compare package"),
        ("package/report.json", "report package"),
        ("profile.yaml", "report package --profile profile.yaml"),
    ],
)
def test_a_newer_format_is_refused(first, monkeypatch, file, command):
    monkeypatch.chdir(first)
    newer = "new-key: 1\nformat: 99" if file == "profile.yaml" else '{"format": 99, "tool": "wtk"}'
    (first / file).write_text(newer)
    result = wtk(*command.split())
    assert result.exit_code == 2 and "has format 99; this wtk reads 1" in result.stderr


def test_load_runs_a_package_whose_report_alone_is_newer(first, caplog):
    (first / "package/report.json").write_text('{"format": 99, "tool": "wtk", "verdict": []}')
    assert toolkit.load(first / "package", device="cpu", max_batch=1).backend == "ort"
    assert "format 99" in caplog.text


def test_format_1_still_opens_once_the_newest_format_is_higher(first, monkeypatch, caplog):
    for kind in formats.NEWEST:
        monkeypatch.setitem(formats.NEWEST, kind, 7)
    (first / "profile.yaml").write_text("format: 1\nbatch: 1-2")
    assert toolkit.load(first / "package", device="cpu").max_batch == 2 and not caplog.text
    assert earlier_report(first / "package/report.json", open_package(first / "package")).verdict.ranking
    assert resolve(str(first / "profile.yaml")).batches == (1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["1/package", "2/package", "2/masks", "2/keypoints", "2/rotated"])
def test_a_stored_graph_gives_the_same_boxes_through_the_gpus_kernels(name):
    image, results = np.full((64, 64, 3), 114, np.uint8), []
    image[16:40, 24:48] = (0, 255, 0)
    for device in "cpu", "cuda":
        options = {"precision": "fp32", "device": device, "max_batch": 2, "decode": "cpu"}
        with toolkit.load(ROOT / "tests/formats" / name, "ort", **options) as detector:
            results.append(detector([image, image[::-1]]))
    assert match_results(*results) == Agreement(paired=2)
