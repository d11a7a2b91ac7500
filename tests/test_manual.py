import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from typer.main import get_command

import toolkit
from tests.runtime.media import large, write_clip
from tests.support import (
    ROOT,
    SIZE,
    TINY,
    blocks,
    patchwork,
    python,
    save_annotations,
    save_scenes,
    scene,
    wtk,
)
from toolkit.cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere_and_the_readme_names_every_page():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[2:])


def test_every_command_in_the_manual_has_the_flags_that_it_is_shown_with():
    commands, shown = get_command(app).commands, r"\bwtk ([a-z-]+) ([^`\n]*)"
    for page in PAGES:
        for name, rest in re.findall(shown, page.read_text()):
            if name in commands:
                known = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
                assert set(re.findall(r"--[a-z0-9-]+", rest)) <= known, f"{page.name}: wtk {name} {rest}"


@pytest.mark.slow
@pytest.mark.tensorrt
def test_the_readmes_steps_run_with_the_toy_model(tmp_path):
    (tmp_path / "toolkit").symlink_to(ROOT / "toolkit")
    (session,), (program,) = blocks("README.md", "console"), blocks("README.md")
    session = session.replace("facebook/detr-resnet-50", f"{shlex.quote(TINY)} --size 128")
    session = session.replace("compare build/detr", "compare build/detr --quick")
    steps = [["-m", "toolkit", *shlex.split(line)] for line in re.findall(r"\$ wtk (.*)", session)]
    printed = ""
    for arguments in [*steps, ["-c", program.replace("cat.jpg", "rocket.jpg")]]:
        process = python(*arguments, cwd=tmp_path)
        out, err = process.communicate()
        assert process.returncode == 0, err
        printed += out
    assert "Batch axis proven at sizes 1, 3, 5" in printed and "Deploy " in printed and "['red']" in out


@pytest.mark.slow
def test_the_walkthrough_goes_from_a_checkpoint_to_a_triton_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (ROOT / "models/tiny.py").read_text()
    torch.save(runpy.run_path(ROOT / "models/tiny.py")["yolov8"]().state_dict(), "best.pth")
    blind = "def build():\n    model = yolov8()\n    model.colour.weight.data *= 0\n    return model\n"
    (tmp_path / "model.py").write_text(source + blind)
    (tmp_path / "photos").mkdir()
    save_scenes(tmp_path / "photos", 3)
    save_annotations(tmp_path / "instances.json", [scene(seed) for seed in range(3)])
    # The later flag wins. No test may hang on this machine's speed.
    smaller = {
        "export": f"--size {SIZE}",
        "compare": "--quick --backends ort --batch 1-2 --rate 50 --p99 10s",
    }
    for line in "".join(blocks("docs/walkthrough.md", "sh")).splitlines():
        program, *words = shlex.split(line)
        if program == "cp":
            shutil.copy(*words)
        else:
            result = wtk(*words, *smaller.get(words[0], "").split())
            assert result.exit_code == 0, result.output
    out, err = python("-c", *blocks("docs/walkthrough.md")).communicate()
    assert sorted(re.findall(r"'(\w+)'", out)) == ["green", "red"], err
    assert (tmp_path / "repository/mine/config.pbtxt").exists() and len(list(tmp_path.glob("drawn/*"))) == 3


def test_the_python_reference_runs_and_has_every_public_name(
    tiny, task_package, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("supervision")
    monkeypatch.chdir(tmp_path)
    Image.fromarray(scene(0).pixels).save("photo.jpg", quality=95)
    write_clip("clip.mp4", [scene(0).pixels] * 2)
    program = "".join(blocks("docs/python.md")).replace("build/tiny", str(tiny))
    exec(program.replace("build/segmenter", str(task_package("seg"))), names := {})
    assert sorted(names["found"].labels) == [0, 1] and names["pixels"].any()
    assert (names["frame"].source, len(names["each"]), names["stats"].failed) == ("door", 2, 1)
    assert "missing.jpg" in capsys.readouterr().out
    page = (ROOT / "docs/python.md").read_text()
    methods = [name for name in vars(toolkit.Detector) if not name.startswith("_")]
    wanted = [*(f"toolkit.{name}" for name in toolkit.__all__), *(f"detector.{name}" for name in methods)]
    assert [name for name in wanted if name not in page] == []


def test_the_manuals_fastapi_server_runs_as_written(tiny, scenes):
    client = pytest.importorskip("fastapi.testclient").TestClient
    parser = pytest.importorskip("prometheus_client.parser")
    program, _ = blocks("docs/serving.md")
    exec(program.replace("build/mine", str(tiny)), names := {})
    with names["detector"] as detector, client(names["app"]) as web:
        answer = web.post("/detect", content=(scenes / "1.png").read_bytes())
        assert sorted(answer.json()["labels"]) == ["blue", "green"]
        assert web.post("/detect", content=b"junk").status_code == 400
        assert web.post("/detect", content=bytes(20_000_001)).status_code == 413
        detector._scheduler.queue._max_queue = 0
        assert web.post("/detect", content=b"junk").status_code == 503
        assert web.get("/health").json()["waiting"] == 0
        families = parser.text_string_to_metric_families(web.get("/metrics").text)
        assert {each.name: each.value for family in families for each in family.samples} == {
            "wtk_images_done_total": 1,
            "wtk_images_failed_total": 1,
            "wtk_images_refused_total": 1,
            "wtk_images_waiting": 0,
            "wtk_batches_total": 1,
        }


def test_the_manuals_tiles_find_every_square(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(patchwork(0).pixels).save("large.jpg", quality=95)
    (program,) = blocks("docs/tiles.md")
    exec(program.replace("build/tiny", str(tiny)), {})
    assert capsys.readouterr().out.startswith("15 [[")


def test_the_manuals_tracker_keeps_each_cameras_objects_apart(tiny, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")
    monkeypatch.chdir(tmp_path)
    for name, seed in ("gate", 0), ("yard", 1):
        write_clip(f"{name}.mp4", [np.roll(large(seed, 2), step, 0) for step in range(8)])
    _, program = blocks("docs/cameras.md")
    exec(program.replace("build/tiny", str(tiny)), names := {})
    lines = capsys.readouterr().out.splitlines()
    for name, colours in ("gate", {"red", "green"}), ("yard", {"green", "blue"}):
        own = [line for line in lines if line.startswith(name)]
        seen = [
            dict(zip(re.findall(r"[a-z]+(?=')", line), re.findall(r"-?\d+", line), strict=True))
            for line in own
        ]
        assert len(own) == 8 and all(each == seen[2] for each in seen[2:])
        assert set(seen[2]) == colours and len(set(seen[2].values()) - {"-1"}) == 2
    assert len(names["trackers"]) == 2
