import re
import shlex

import pytest
from typer.main import get_command

import toolkit
from tests.support import TINY, wtk
from toolkit.cli import app

COMMANDS = get_command(app).commands


def test_the_three_main_commands_come_first_and_no_description_is_cut():
    shown = wtk("--help").stdout
    listed = dict(re.findall(r"^  ([a-z-]{4,}) {2,}(.+)$", shown, re.MULTILINE))
    listed = {name: text for name, text in listed.items() if not name.startswith("-")}
    assert list(listed)[:3] == ["export", "build-engine", "compare"] and set(listed) == set(COMMANDS)
    assert all(text == COMMANDS[name].help.splitlines()[0] for name, text in listed.items())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_stands_once_under_a_heading(name):
    shown = wtk(name, "--help").stdout
    listed = re.findall(r"^  (?:-\w, )?(--[a-z0-9-]+)", shown, re.MULTILINE)
    flags = [max(each.opts, key=len) for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert sorted(listed) == sorted([*flags, "--help"])


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_examples_parse(name):
    examples = re.findall(rf"^  wtk {name} (.+)$", wtk(name, "--help").stdout, re.MULTILINE)
    assert examples
    for example in examples:
        assert COMMANDS[name].make_context(name, shlex.split(example)).args == []


@pytest.mark.parametrize(
    ("flag", "typed", "meant"),
    [
        ("--head", "yolo8", "yolov8"),
        ("--resize", "Leterbox", "letterbox"),
        ("--precision", "fp32,f16", "fp16"),
        ("--backends", "tensorrt", "trt"),
        ("--backends", "onnxruntime", "ort"),
        ("--backends", "pytorch", "torch"),
        ("--device", "cude", "cuda"),
        ("--device", "gpu", "cuda"),
        ("--profile", "single-cam", "single-camera"),
    ],
)
def test_a_misspelt_choice_names_the_nearest(tmp_path, flag, typed, meant):
    result = wtk("compare", TINY, "-o", tmp_path / "out", flag, typed)
    assert result.exit_code == 2 and f"Did you mean {meant}?" in result.stderr


def test_a_word_like_no_choice_gets_no_guess(tmp_path):
    said = wtk("export", TINY, "-o", tmp_path / "out", "--resize", "pad").stderr
    assert "Use letterbox or stretch" in said and "Did you mean" not in said


@pytest.mark.parametrize(
    ("options", "meant"),
    [({"backend": "onnx"}, "ort"), ({"precision": "half"}, "fp16"), ({"decode": "cuda"}, "gpu")],
)
def test_so_does_load(tiny, options, meant):
    with pytest.raises(toolkit.BadInput, match=f"Did you mean {meant}"):
        toolkit.load(tiny, device="cpu", **options)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("build folder", "Did you mean 'build-engine'?"),
        ("export model.pt --imgsz 640", "Use --size."),
        ("detect folder --conf=0.3", "Use --threshold."),
        ("build-engine folder --fp16", "Use --precision."),
    ],
)
def test_another_tools_word_names_wtks(typed, meant):
    result = wtk(*typed.split())
    assert result.exit_code == 2 and meant in result.stderr
