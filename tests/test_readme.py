import re
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.runtime.media import large, write_clip
from tests.support import ROOT, patchwork, python


@pytest.mark.slow
@pytest.mark.tensorrt
def test_the_readmes_steps_run_as_written(tmp_path):
    for folder in ("models", "toolkit"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    blocks = re.findall(r"```(?:sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    steps, program = [block for block in blocks if "build/tiny" in block]
    for arguments in [
        *(["-m", "toolkit", *shlex.split(line)[1:]] for line in steps.splitlines()),
        ["-c", program],
    ]:
        process = python(*arguments, cwd=tmp_path)
        out, err = process.communicate()
        assert process.returncode == 0, err
    assert "['red']" in out


def test_the_manuals_fastapi_server_runs_as_written(tiny, scenes):
    client = pytest.importorskip("fastapi.testclient").TestClient
    parser = pytest.importorskip("prometheus_client.parser")
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    exec(program.replace("build/tiny", str(tiny)), names := {})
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
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tiles.md").read_text(), re.DOTALL)
    exec(program.replace("build/tiny", str(tiny)), {})
    assert capsys.readouterr().out.startswith("15 [[")


def test_the_manuals_tracker_keeps_each_cameras_objects_apart(tiny, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")
    monkeypatch.chdir(tmp_path)
    for name, seed in ("gate", 0), ("yard", 1):
        write_clip(f"{name}.mp4", [np.roll(large(seed, 2), step, 0) for step in range(8)])
    _, program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cameras.md").read_text(), re.DOTALL)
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
