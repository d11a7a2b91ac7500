import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.records.reports import edited
from tests.support import ROOT, TINY, python, wtk, zoo


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.pt"], "absent.pt does not exist"),
        ([ROOT / "models" / "tiny.py"], "tiny.py:function"),
        ([TINY + "x"], "It defines PatchFinder, Yolov8, Yolov5, yolov8, yolov5"),
        ([zoo("not_a_module")], "returned a dict"),
        ([ROOT / "README.md"], "not a checkpoint, TorchScript file"),
        ([TINY, "--size", "99999"], "from 8 to 8192"),
        ([TINY, "--size", "big"], "384x640"),
        ([TINY, "--precision", "fp8"], "Use fp32, fp16 or int8"),
        ([TINY, "--precision", "int8"], "your own images"),
        ([TINY, "--head", "yolo"], "Use auto, yolov5"),
        ([TINY, "--iou", "45"], "from 0 to 1"),
        ([TINY, "--std", "0"], "all above 0"),
        ([TINY, "--images", ROOT / "scripts"], "holds no images"),
    ],
)
def test_bad_input_exits_2_with_one_message(tmp_path, arguments, complaint):
    result = wtk("export", *arguments, "-o", tmp_path / "out")
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_verbose_adds_the_traceback_on_either_side_of_the_command(tmp_path):
    assert "Traceback" in wtk("--verbose", "build-engine", tmp_path).stderr
    assert "Traceback" in wtk("build-engine", tmp_path, "--verbose").stderr


def test_export_options_on_a_package_are_refused(tiny):
    result = wtk("compare", tiny, "--size", 320)
    assert result.exit_code == 2 and "exported already" in result.stderr


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("build/mine photos", "Write --images photos"),
        ("build/mine --backends ort trt", "with commas"),
        ("build/mine --sweep 320 640", "with commas"),
        ("build/mien", "build/mien does not exist. Did you mean build/mine?"),
    ],
)
def test_a_word_that_is_no_model_stops_compare_at_once(tiny, scenes, tmp_path, monkeypatch, words, advice):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "build/mine")
    shutil.copytree(scenes, "photos")
    result = wtk("compare", *words.split())
    assert result.exit_code == 2 and advice in result.stderr
    assert [each.name for each in tmp_path.glob("build/*")] == ["mine"]


def test_help_imports_nothing_heavy():
    out, err = python("-X", "importtime", "-m", "toolkit", "compare", "--help").communicate()
    imported = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert "--batch" in out and "typer" in imported
    assert not imported & {"torch", "numpy", "onnxruntime", "onnx"}


def test_escape_codes_in_names_never_reach_the_terminal(package, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "\x1b]0;title\x07\x9b2J.jpg").write_text("no image")
    report = edited(tmp_path, lambda report, _: report["model"].update(name="\x1b[2J"))
    for arguments in (
        ["detect", package, tmp_path / "photos", "--device", "cpu", "-o", tmp_path / "found.json"],
        *(["report", report, *form] for form in ([], ["--format", "md"], ["--format", "csv"])),
    ):
        said = wtk(*arguments).output
        assert "\\x1b" in said and not set(said) & set("\x1b\x07\x9b")


def test_a_hub_that_refuses_is_not_called_unreachable(tmp_path):
    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Refusing) as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.setenv("HF_HUB_OFFLINE", "0")
        _, err = python("-m", "toolkit", "export", "some/gated-model", "-o", tmp_path / "out").communicate()
        hub.shutdown()
    assert "answered HTTP 403" in err and "connect" not in err
