"""What is copied to a server or a colleague holds none of the user's pixels, folders or name."""

import shutil
import zipfile

import numpy as np
import pytest
import torch

from tests.support import ROOT, SIZE, export_model, fitted, wtk, zoo
from toolkit.export.run import export
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.package.folder import open_package
from toolkit.package.manifest import Recipe
from toolkit.package.origins import located
from toolkit.records.reader import read_report
from toolkit.sources.loading import load_source
from toolkit.system.privacy import shareable, shareable_path

SMALL = "--device", "cpu", "--batch", "1", "--quick"


def contents(path):
    """Of an archive's members too."""
    if not zipfile.is_zipfile(path):
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist()]


def assert_anonymous(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    words = [str(each).encode() for each in (*secrets, ROOT, "site-packages")]
    leaks = [
        (path.name, word) for path in files for word in words if any(word in each for each in contents(path))
    ]
    assert files and not leaks


@pytest.fixture(scope="module")
def home(tmp_path_factory, scenes):
    """A user's, with a model, its weights and images, after the commands that write into a package."""
    home = tmp_path_factory.mktemp("homes") / "ada-lovelace"
    shutil.copytree(scenes, home / "photos")
    shutil.copy(ROOT / "models/tiny.py", home / "net.py")
    model = f"{home / 'net.py'}:yolov8"
    torch.save(load_source(Recipe(model=model)).module.state_dict(), home / "best.pt")
    flags = "--weights", home / "best.pt", "--size", SIZE, "--images", home / "photos", "--backends", "ort"
    result = wtk("compare", model, "-o", home / "package", *flags, *SMALL)
    assert result.exit_code == 0, result.output
    return home


def test_a_package_its_report_and_its_repository_name_no_folder(home):
    assert wtk("triton", home / "package", "-o", home / "repository").exit_code == 0
    for name in "package", "repository":
        assert_anonymous(home / name, home.name, home.parent)
    assert "wtk compare net.py:yolov8 --output package" in read_report(home / "package").command


def test_they_hold_no_pixel_of_the_users_images(home):
    canvas = open_package(home / "package").manifest.variants[0].canvas
    with np.load(home / "package/reference.npz") as stored:
        (images,) = (each for each in stored.values() if each.dtype == np.uint8)
    np.testing.assert_array_equal(images, [fitted(read_image(path), canvas) for path in find_images(None)])
    assert not list((home / "package").glob("*.jpg")) and (home / "package.preview.jpg").exists()
    assert not read_report(home / "package").pictures
    assert "image/jpeg" not in (home / "package/report.html").read_text()


def test_the_model_is_found_again_only_by_the_user_who_exported_it(home, tmp_path, monkeypatch):
    copy = open_package(shutil.copytree(home / "package", tmp_path / "copy"))
    assert located(copy.manifest).weights == str(home / "best.pt")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert located(copy.manifest).weights == "best.pt"
    again = export(located(copy.manifest).model_copy(update=_paths(home)), copy.folder, reuse=True)
    assert again.manifest.variants == copy.manifest.variants
    assert located(again.manifest).weights == str(home / "best.pt")


def test_reports_side_by_side_have_only_what_tells_them_apart(home, tmp_path):
    shutil.copytree(home / "package", home / "other")
    views = [word for name in ("a.html", "a.md", "a.csv") for word in ("-o", tmp_path / name)]
    assert wtk("report", home / "package/report.json", home / "other/report.json", *views).exit_code == 0
    assert_anonymous(tmp_path, home.name)
    assert "other/report.json" in (tmp_path / "a.csv").read_text()


def test_an_export_that_holds_the_users_images_is_not_reused(home, tmp_path):
    package = open_package(shutil.copytree(home / "package", tmp_path / "copy"))
    old = package.manifest.model_copy(update={"is_private": True})
    (package.folder / "manifest.json").write_text(old.model_dump_json())
    assert not export(located(old), package.folder, reuse=True).manifest.is_private
    assert open_package(ROOT / "tests/formats/2/sizes").manifest.is_private


def _paths(home):
    return {"model": f"{home / 'net.py'}:yolov8", "weights": str(home / "best.pt")}


@pytest.mark.slow
def test_nor_does_a_model_that_needs_torch_export(tmp_path, scenes):
    package = export_model(zoo("OnlyDynamoCan"), tmp_path / "out", scenes)
    assert (package.folder / "model.pt2").exists()
    assert_anonymous(package.folder, tmp_path)


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/home/ada/x.jpg is cut short", "~/x.jpg is cut short"),
        ("Run: wtk build-engine '/srv/ada/my package'", "Run: wtk build-engine 'my package'"),
        ("12 images/s, 1/8, http://host/a, /model.0/Conv", "12 images/s, 1/8, http://host/a, Conv"),
    ],
)
def test_messages_lose_their_folders(text, shared, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert shareable(text) == shared


def test_a_path_is_kept_only_from_a_working_folder_that_does_not_name_the_user(tmp_path, monkeypatch):
    (home := tmp_path / "ada").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    assert [shareable_path(str(each)) for each in (home / "a/b", "../c/d", "hub/name")] == [
        "a/b",
        "d",
        "hub/name",
    ]
    monkeypatch.chdir(tmp_path)
    assert [shareable_path(each) for each in ("ada/a/b", "ada")] == ["b", "~"]
