import logging
import os
import shutil
import signal
from itertools import product

import pytest
from filelock import FileLock
from PIL import Image

from tests.support import ECHO_IOU, TALL, TINY, WIDE, export_model, save_scenes, shaped_scene, zoo
from toolkit.engine.run import build_engine
from toolkit.package.folder import open_package
from toolkit.runtime.backends import trt_library
from toolkit.runtime.gpu.cuda import probe


def pytest_configure():
    # A runner in the background inherits an ignored SIGINT, and would pass that on to every command.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    gpu, why = probe()
    if item.get_closest_marker("gpu") and gpu is None:
        pytest.skip(f"needs a GPU: {why}")
    if item.get_closest_marker("no_gpu") and gpu:
        pytest.skip("checks what a machine without a GPU does")
    if item.get_closest_marker("tensorrt") and not trt_library.installed():
        pytest.skip("needs TensorRT")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Given a name and a function that fills a folder, that folder. All of xdist's workers share it."""
    own = tmp_path_factory.getbasetemp()
    root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared"
    root.mkdir(exist_ok=True)

    def folder_of(name, fill):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def with_engines(made_once):
    """Given a shared package, its precisions and batch sizes, a copy with those engines. Only read it."""

    def copy_of(package, precisions, batches):
        def fill(folder):
            shutil.copytree(package, folder, dirs_exist_ok=True)
            for precision, variant in product(precisions, range(len(open_package(folder).manifest.variants))):
                build_engine(folder, precision, batches, variant=variant)

        return made_once("-".join(map(str, [package.name, *precisions, *batches])), fill)

    return copy_of


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(made_once):
    """Every export notes there where its model is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(made_once("state", lambda folder: None)))
        yield


@pytest.fixture(autouse=True)
def _library_logging():
    """Undo what the command does to the logger."""
    yield
    log = logging.getLogger("toolkit")
    log.handlers.clear()
    log.propagate = True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def scenes(made_once):
    return made_once("scenes", lambda folder: save_scenes(folder, 6))


@pytest.fixture(scope="session")
def tiny(made_once, scenes):
    """The tiny detector's package. Tests that change one take `package`."""
    return made_once("tiny", lambda folder: export_model(TINY, folder, scenes))


@pytest.fixture
def package(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my package")


@pytest.fixture(scope="session")
def shaped_scenes(made_once):
    """Four wide and two tall."""

    def save(folder):
        for seed in range(6):
            Image.fromarray(shaped_scene(seed, TALL if seed % 3 == 1 else WIDE)).save(folder / f"{seed}.png")

    return made_once("shaped", save)


@pytest.fixture(scope="session")
def two_sizes(made_once, shaped_scenes):
    return made_once("two", lambda folder: export_model(TINY, folder, shaped_scenes, sizes=(WIDE, TALL)))


@pytest.fixture(scope="session")
def task_package(made_once, scenes):
    """Given seg, pose or obb, the package of a tiny model with that task."""

    def exported(task):
        model = zoo({"seg": "Segmenter", "pose": "Poser", "obb": "Turner"}[task])
        return made_once(task, lambda folder: export_model(model, folder, scenes, head=f"yolov8-{task}"))

    return exported


def _export_echo(folder, nms):
    options = {"size": (256, 256), "head": "yolov8", "iou": ECHO_IOU, "nms": nms}
    export_model(zoo("Echo"), folder, None, ["fp32"], **options)


@pytest.fixture(scope="session")
def echo(made_once):
    return made_once("echo", lambda folder: _export_echo(folder, nms=False))


@pytest.fixture(scope="session")
def echo_with_nms(made_once):
    return made_once("echo-with-nms", lambda folder: _export_echo(folder, nms=True))
