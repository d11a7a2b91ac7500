import functools
import logging
import shutil
import signal

import pytest
from PIL import Image

from tests.support import ECHO_IOU, TALL, TINY, WIDE, export_model, save_scenes, shaped_scene, zoo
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


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Every export notes there where its model is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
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
def scenes(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("scenes"), 6)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, scenes):
    """The tiny detector's package. Tests that change one take `package`."""
    return export_model(TINY, tmp_path_factory.mktemp("tiny"), scenes).folder


@pytest.fixture
def package(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my package")


@pytest.fixture(scope="session")
def shaped_scenes(tmp_path_factory):
    """Four wide and two tall."""
    folder = tmp_path_factory.mktemp("shaped")
    for seed in range(6):
        Image.fromarray(shaped_scene(seed, TALL if seed % 3 == 1 else WIDE)).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="session")
def two_sizes(tmp_path_factory, shaped_scenes):
    folder = tmp_path_factory.mktemp("two")
    return export_model(TINY, folder, shaped_scenes, sizes=(WIDE, TALL)).folder


@pytest.fixture(scope="session")
def task_package(tmp_path_factory, scenes):
    """Given seg, pose or obb, the package of a tiny model with that task."""

    @functools.cache
    def exported(task):
        model = zoo({"seg": "Segmenter", "pose": "Poser", "obb": "Turner"}[task])
        return export_model(model, tmp_path_factory.mktemp(task), scenes, head=f"yolov8-{task}").folder

    return exported


def _echo(folder, nms):
    options = {"size": (256, 256), "head": "yolov8", "iou": ECHO_IOU, "nms": nms}
    return export_model(zoo("Echo"), folder, None, ["fp32"], **options).folder


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    return _echo(tmp_path_factory.mktemp("echo"), nms=False)


@pytest.fixture(scope="session")
def echo_with_nms(tmp_path_factory):
    return _echo(tmp_path_factory.mktemp("echo"), nms=True)
