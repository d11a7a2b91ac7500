"""The half that the GPU backends share, on host memory. test_gpu.py runs the real backends."""

import numpy as np
import pytest

from tests.runtime.gpu.host import HostDriver, device_array
from toolkit.package.folder import open_package
from toolkit.package.manifest import TensorSpec
from toolkit.runtime.backends.graph_runner import GraphRunner
from toolkit.runtime.backends.interface import Order
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.system.progress import silent


class Summer(GraphRunner):
    """Its one output is the sum of each image's bytes. Only sizes 2 and 4 are captured."""

    def __init__(self, manifest, driver, workspace=None):
        outputs = {"outputs": [TensorSpec(name="sum", dtype="int64", shape=())]}
        super().__init__(manifest, manifest.variants[0].model_copy(update=outputs), workspace or Workspace())
        self.driver, self.captured, self.is_released = driver, [], False

    def sizes_to_capture(self, sizes):
        return [2, 4, 8]

    def capture(self, source, targets):
        images, sums = device_array(source), device_array(targets[0])
        self.captured.append(len(images))
        return lambda: self.driver.queues[self.stream.handle].append(lambda: images.sum((1, 2, 3), out=sums))

    def release(self):
        self.is_released = True


@pytest.fixture
def runner(tiny, monkeypatch):
    made = Summer(open_package(tiny).manifest, HostDriver(monkeypatch))
    made.prepare(range(1, 5), silent)
    return made


def images(runner, count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, *runner.variant.input.shape), np.uint8)


def assert_sums(outputs, batch):
    assert outputs[0][: len(batch)].tolist() == [image.sum() for image in batch]


def test_sizes_are_captured_largest_first_and_the_others_run_padded(runner):
    assert runner.captured == [4, 2]
    for count in (4, 1, 3, 2):
        batch = images(runner, count, count)
        for form in (batch, list(batch), batch[:, ::-1]):
            assert_sums(outputs := runner.run(form), batch)
            assert len(outputs[0]) == count + count % 2


def test_a_wait_that_sleeps_gives_the_same(runner):
    assert_sums(runner.run(batch := images(runner, 3, 0), Order(spins=False)), batch)


@pytest.mark.parametrize(("steps", "expected"), [(1, [3, 4]), (2, [1, 2, 3, 4])])
def test_a_twin_takes_only_batches_that_it_pads_alike(runner, steps, expected):
    runner.twin_steps = [steps]
    assert runner.twin_sizes() == [expected]
    runner.has_graphs = False
    assert not runner.twin_sizes()


def test_a_refused_kernel_is_noted_and_a_wrong_shape_never_reaches_the_driver(runner):
    assert not runner.resizes and "resized on the CPU" in runner.notes[0]
    with pytest.raises(ValueError, match="do not fit"):
        runner.run([np.zeros((5, 5, 3), np.uint8)])
    assert_sums(runner.run(batch := images(runner, 2, 0)), batch)


def test_closing_waits_for_queued_work_and_frees_everything(runner):
    runner.launches[2]()
    runner.close()
    assert runner.is_released and not runner.driver.memory and runner.driver.depth == 0


def test_input_sizes_share_one_scratch_block_until_the_last_is_closed(tiny, monkeypatch):
    driver, workspace = HostDriver(monkeypatch), Workspace()
    first, second = (Summer(open_package(tiny).manifest, driver, workspace) for _ in range(2))
    for each in first, second:
        each.prepare([2], silent)
    with first.stream:
        scratch = workspace.scratch
    first.close()
    assert scratch in driver.memory
    assert second.run(np.ones((2, *second.variant.input.shape), np.uint8))[0].all()
    second.close()
    assert not driver.memory
