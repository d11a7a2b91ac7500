"""Several models and input sizes, through the command line."""

import json
import shutil

import pytest

import toolkit
from tests.support import SIZE, TINY, assert_finds, scene, wtk
from toolkit.cli.common.candidates import distinct

FLAGS = "--device", "cpu", "--quick", "--batch", 1


@pytest.fixture(scope="module")
def annotations(tmp_path_factory, scenes):
    objects = [
        {"image_id": seed, "category_id": label, "bbox": [x, y, x2 - x, y2 - y]}
        for seed in range(6)
        for (x, y, x2, y2), label in zip(scene(seed).boxes.tolist(), scene(seed).labels, strict=True)
    ]
    objects.append({"image_id": 0, "category_id": 0, "bbox": [0, 0, 2, 2]})  # which no model finds
    content = {
        "images": [
            {"id": seed, "file_name": f"{seed}.png", "width": SIZE, "height": SIZE} for seed in range(6)
        ],
        "categories": [{"id": at, "name": name} for at, name in enumerate(("red", "green", "blue"))],
        "annotations": [{"id": at, **each} for at, each in enumerate(objects, 1)],
    }
    (path := tmp_path_factory.mktemp("labels") / "scenes.json").write_text(json.dumps(content))
    return "--images", scenes, "--annotations", path


@pytest.fixture(scope="module")
def swept(tmp_path_factory, annotations):
    """At 192 the toy is slower, and no more accurate."""
    folder = tmp_path_factory.mktemp("swept")
    (broken := folder / "broken.onnx").write_text("no model")
    command = "compare", broken, TINY, "--sweep", "96,192", "-o", folder / "out", *annotations, *FLAGS
    return command, folder / "out", wtk(*command)


def test_a_sweep_chooses_and_ends_in_the_line_that_loads_the_choice(swept):
    _, folder, result = swept
    saved = json.loads((folder / "report.json").read_text())
    broken, _, small, large = saved["candidates"]
    assert result.exit_code == 1 and "is not ONNX" in broken["failure"]
    assert (saved["chosen"], small["size"], large["size"]) == ("tiny-yolov8-96", [96, 96], [192, 192])
    assert small["on_frontier"] and not large["on_frontier"] and 99 > small["map"] > 80
    assert small["p99_ms"] >= small["p50_ms"] > 0 and small["images_per_s"] > 0
    assert [row["mode"] for row in small["report"]["rows"]] == ["tuned"]
    lines, names = result.stdout.splitlines(), {"toolkit": toolkit}
    assert len(lines) <= 30 and f"Use threshold={small['threshold']:g}" in " ".join(lines)
    exec(lines[-1], names)
    with names["detector"] as detector:
        assert_finds(detector(scene(8).pixels, small["threshold"])[0], scene(8))
    page = (folder / "report.html").read_text()
    order = "Accuracy against latency", "Precision and recall", "AP by class", "toolkit.load(&#34;"
    assert not list(folder.rglob("*.jpg")) and len(list(folder.with_suffix(".previews").iterdir())) == 2
    assert sorted(order, key=page.index) == list(order) and str(folder) not in page


def test_resume_measures_nothing_again(swept):
    command, folder, _ = swept
    before = json.loads((folder / "report.json").read_text())["candidates"]
    after = json.loads(wtk(*command, "--resume", "--json").stdout)["candidates"]
    assert [each["p50_ms"] for each in after] == [each["p50_ms"] for each in before]


def test_saved_reports_give_the_same_choice_and_other_budgets_another(swept):
    _, folder, _ = swept
    folders = folder / "tiny-yolov8-192", folder / "tiny-yolov8-96"
    result = wtk("report", *folders, "--json", "--min-map", 50)
    assert (result.exit_code, result.stderr, json.loads(result.stdout)["chosen"]) == (0, "", "tiny-yolov8-96")
    result = wtk("report", folder, "--p99", "0.001ms")
    assert result.exit_code == 1 and "No candidate is inside the budgets" in result.stdout
    assert wtk("report", folder, "--format", "csv").stdout.count("tiny-yolov8-") == 2


def test_min_map_is_a_budget_for_one_model_and_a_profiles_key(swept, tmp_path):
    _, folder, _ = swept
    (profile := tmp_path / "site.yaml").write_text("min-map: 99")
    result = wtk("report", folder / "tiny-yolov8-192", "--profile", profile)
    assert result.exit_code == 1 and "under --min-map 99" in " ".join(result.stdout.split())


def test_packages_without_annotations_get_times_and_no_choice(swept, tiny, scenes, tmp_path):
    before = sorted(tiny.iterdir())
    result = wtk(
        "compare", tiny, swept[1] / "tiny-yolov8-96", "gone.onnx", "--images", scenes, "-o", tmp_path, *FLAGS
    )
    assert result.exit_code == 1 and "Failed: gone" in result.stdout
    assert "Accuracy cannot be ranked" in result.stdout
    assert sorted(tiny.iterdir()) == before


def test_a_candidate_that_was_exported_again_is_not_chosen(swept, tmp_path):
    folder = shutil.copytree(swept[1], tmp_path / "copy")
    assert f'load("{folder / "tiny-yolov8-96"}"' in wtk("report", folder).stdout
    assert wtk("export", TINY, "--size", 64, "-o", folder / "tiny-yolov8-96").exit_code == 0
    assert json.loads(wtk("report", folder, "--json").stdout)["chosen"] == "tiny-yolov8-192"


def test_the_runs_of_a_grid_are_told_apart():
    paths = [f"runs/{model}/{run}/weights/best.pt" for model in "ns" for run in ("train", "train2")]
    names = ["n-train-best", "n-train2-best", "s-train-best", "s-train2-best"]
    assert list(distinct(dict.fromkeys(paths, "best")).values()) == names


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--sweep", "96,128", "--size", 96), "Drop one"),
        (("--sweep", "96,big"), "is not a size"),
        (("--min-map", 40), "Add --annotations"),
        (("--min-map", 0.4), "Write 40"),
        (("--sweep", 96, "--engine", "a.engine"), "one model at a time"),
    ],
)
def test_flags_that_cannot_hold_are_refused_at_once(tmp_path, flags, complaint):
    result = wtk("compare", TINY, "-o", tmp_path / "out", *flags)
    assert result.exit_code == 2 and complaint in " ".join(result.stderr.split())
    assert not (tmp_path / "out").exists()
