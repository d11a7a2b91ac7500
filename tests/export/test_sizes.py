import json
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import toolkit
from tests.support import ROOT, SIZES, TALL, TINY, WIDE, export_model, shaped_scene, wtk, zoo
from toolkit.export import run, side_by_side
from toolkit.export.run import export
from toolkit.export.sizes import ImageShapes, better_flags, choose_sizes
from toolkit.images.finding import find_images
from toolkit.package.folder import open_package
from toolkit.package.manifest import Recipe
from toolkit.package.origins import located
from toolkit.package.sizes import parse_sizes
from toolkit.sources import huggingface_processor
from toolkit.sources.huggingface_processor import with_processing
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source

UNSEEDED = """
import os

def own():
    model = yolov8()
    model.colour.weight.data *= 1 + os.getpid() % 1000 * 1e-6
    return model
"""
YOLO, DETR = [(640, 640)], [(800, 1333), (1333, 800)]


@pytest.mark.parametrize(
    ("shapes", "bounds", "stretches", "sizes"),
    [
        ([(1920, 1080)] * 50 + [(1280, 720)] * 5, YOLO, False, [(384, 640)]),
        ([(1920, 1080)] * 99 + [(500, 500)], YOLO, False, [(384, 640)]),
        ([(1920, 1080)] * 3 + [(1080, 1920)] * 5, YOLO, False, [(640, 384), (384, 640)]),
        ([(1920, 1080)], DETR, False, [(768, 1344)]),
        (
            [(640, 480)] * 3 + [(480, 640)] * 2 + [(50, 50)],
            DETR,
            True,
            [(800, 1056), (1056, 800), (800, 800)],
        ),
    ],
)
def test_auto_suits_the_shapes_of_the_images(shapes, bounds, stretches, sizes):
    assert list(ImageShapes.scaled(shapes, bounds, stretches).best_sizes(32)) == sizes


def test_auto_never_chooses_over_three():
    shapes = np.random.default_rng(0).integers(10, 4000, (300, 2)).tolist()
    assert len(ImageShapes.scaled(shapes, DETR, True).best_sizes(32)) == 3


def test_other_sizes_are_suggested_only_where_they_fit_clearly_better(shaped_scenes):
    source = Source(torch.nn.Identity(), b"", size=(800, 800), head="detr", bounds=tuple(DETR))
    images, recipe, remedy = find_images(shaped_scenes), Recipe(model=""), "--size 800x1344,1344x800"
    assert better_flags(source, recipe, [(800, 800)], images) == remedy
    assert better_flags(source, recipe, SIZES, images) == remedy  # the right shapes, and too small
    assert better_flags(source, recipe, [(800, 1280), (1280, 800)], images) is None
    fixed = replace(source, stride=None)
    assert better_flags(fixed, recipe, SIZES, images) == "--size 800x800"
    assert "without --resize" in better_flags(
        fixed, Recipe(model="", resize="letterbox"), [(800, 800)], images
    )


@pytest.mark.parametrize(
    ("shapes", "sizes"),
    [
        (None, ((800, 1120), (1120, 800))),
        ([(640, 480)] * 3 + [(640, 427)] * 3 + [(427, 640)] * 2, ((800, 1120), (1120, 800))),
        ([(480, 640)] * 3, ((1120, 800),)),
        ([(1920, 1080)] * 3, ((736, 1344),)),
    ],
)
def test_a_model_that_keeps_an_images_shape_gets_the_fewest_sizes_that_suit(shapes, sizes, tmp_path):
    source = with_processing(Source(torch.nn.Identity(), b"", head="detr"), {}, huggingface_processor.DETR)
    for at, shape in enumerate(shapes or ()):
        Image.new("L", shape).save(tmp_path / f"{at}.png")
    assert choose_sizes(source, Recipe(model=""), find_images(tmp_path if shapes else None)) == sizes


def test_the_bundled_photographs_never_choose_a_size():
    source, recipe = Source(torch.nn.Identity(), b"", size=(640, 640)), Recipe(model="")
    assert better_flags(source, recipe, [(640, 640)], find_images(None)) is None
    assert better_flags(source, recipe, [(64, 64)], find_images(None)) == "--size 640x640"


def test_an_export_with_no_size_follows_the_images_only_if_the_model_keeps_their_shape(tmp_path, monkeypatch):
    Image.fromarray(shaped_scene(0, WIDE)).save(tmp_path / "wide.png")
    own = {"size": WIDE, "further_sizes": (TALL,), "bounds": SIZES}
    monkeypatch.setattr(run, "load_source", lambda recipe: replace(load_source(recipe), **own))
    monkeypatch.setattr(side_by_side, "count_processes", lambda sizes: 1)

    def sizes(images):
        return export(Recipe(model=TINY), tmp_path / "out", ["fp32"], images, reuse=True).manifest.sizes

    assert (sizes(tmp_path), sizes(None)) == ((WIDE,), SIZES)
    own = {"size": (160, 160)}
    assert sizes(tmp_path) == ((160, 160),)


def test_auto_from_the_command(shaped_scenes, tmp_path):
    flags = "export", TINY, "-o", tmp_path, "--size", "Auto", "--precision", "fp32"
    result = wtk(*flags)
    assert result.exit_code == 2 and "Give --images" in result.stderr
    assert wtk(*flags, "--images", shaped_scenes).exit_code == 0
    assert open_package(tmp_path).manifest.recipe.sizes == ((384, 640), (640, 384))


@pytest.mark.parametrize(
    ("text", "sizes"),
    [(" 96X160, 160 x 96", SIZES), ("64,96x160,64x64", ((64, 64), WIDE)), ("64", ((64, 64),))],
)
def test_sizes_as_people_type_them(text, sizes):
    assert parse_sizes(text) == sizes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("384,640", "one size or two"),
        ("64x64,", "not a size"),
        ("64x64,auto", "not a size"),
        ("8," * 20, "limit"),
    ],
)
def test_doubtful_sizes_are_refused(text, words):
    with pytest.raises(toolkit.BadInput, match=words):
        parse_sizes(text)


def test_each_size_is_checked_and_they_share_their_weights(two_sizes):
    package = open_package(two_sizes)
    assert package.manifest.format == 3 and package.manifest.sizes == SIZES
    wide, tall = package.manifest.variants
    for precision in "fp32", "fp16":
        assert wide.graphs[precision].matched == tall.graphs[precision].matched == 1
        assert wide.graphs[precision].data == tall.graphs[precision].data
    weights = load_source(located(package.manifest)).module.moments.weight.detach().numpy().tobytes()
    assert sum(path.read_bytes().count(weights) for path in two_sizes.glob("*.onnx*")) == 1
    files = {each.file for each in package.manifest.artifacts()} | {"manifest.json"}
    assert {path.name for path in two_sizes.iterdir() if not path.name.startswith(".")} == files


def test_exporting_one_size_again_leaves_no_file_of_the_other(two_sizes, tiny, shaped_scenes, tmp_path):
    folder = shutil.copytree(two_sizes, tmp_path / "package")
    export_model(TINY, folder, shaped_scenes)
    stored = json.loads((folder / "manifest.json").read_text())
    assert stored["format"] == 3 and len(stored["variants"]) == 1 and "canvas" not in stored
    assert {path.name for path in folder.iterdir()} == {path.name for path in tiny.iterdir()}


def test_a_size_that_the_model_cannot_take_leaves_nothing(tmp_path):
    result = wtk("export", zoo("Strided"), "-o", tmp_path / "out", "--size", "96x96,96x100")
    assert result.exit_code == 2 and "Give --size 96x128" in result.stderr
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_raw_head_takes_several_sizes(shaped_scenes, tmp_path):
    export_model(TINY, tmp_path, shaped_scenes, ["fp32"], sizes=(WIDE, (64, 32)), head="raw")
    with toolkit.load(tmp_path, device="cpu", max_batch=2) as detector:
        results = detector([np.zeros((*TALL, 3), np.uint8), np.zeros((3, *WIDE), np.float32)])
    assert [each["output"].shape for each in results] == [(7, 3 * 8 * 4), (7, 3 * 12 * 20)]


@pytest.fixture
def side_by_side_on(monkeypatch):
    monkeypatch.setattr(side_by_side, "count_processes", lambda sizes: sizes)


def test_sizes_that_are_exported_side_by_side_are_those_of_one_process(
    two_sizes, shaped_scenes, tmp_path, side_by_side_on, monkeypatch
):
    real, here = side_by_side.export_variant, []
    monkeypatch.setattr(side_by_side, "export_variant", lambda *given: here.append(1) or real(*given))
    package = export_model(TINY, tmp_path / "out", shaped_scenes, sizes=SIZES)
    assert len(here) == 1 and package.manifest.onnx_sha256 == open_package(two_sizes).manifest.onnx_sha256


@pytest.mark.slow
def test_a_model_that_loads_differently_in_a_worker_is_exported_here(
    shaped_scenes, tmp_path, side_by_side_on
):
    (tmp_path / "mine.py").write_text((ROOT / "models/tiny.py").read_text() + UNSEEDED)
    model = f"{tmp_path / 'mine.py'}:own"
    package = export_model(model, tmp_path / "out", shaped_scenes, ["fp32"], sizes=SIZES)
    weights = load_source(located(package.manifest)).module.colour.weight.detach().numpy().tobytes()
    assert all(weights in package.onnx(each, "fp32").read_bytes() for each in package.manifest.variants)


def test_a_worker_that_is_not_needed_is_ended(two_sizes, shaped_scenes, tmp_path, side_by_side_on):
    folder, before = shutil.copytree(two_sizes, tmp_path / "copy"), psutil.Process().children()
    package = export(Recipe(model=TINY, sizes=SIZES), folder, (), shaped_scenes, reuse=True)
    assert package.manifest == open_package(two_sizes).manifest and psutil.Process().children() == before
