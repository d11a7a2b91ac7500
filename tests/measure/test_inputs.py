import numpy as np

from toolkit.images.finding import find_images
from toolkit.measure.inputs import InputPool, write_pool
from toolkit.package.folder import open_package
from toolkit.runtime.preparing import prepare_input


def test_calls_of_any_size_take_every_image_in_turn(tiny, scenes, tmp_path):
    manifest, paths = open_package(tiny).manifest, list(map(str, find_images(scenes)))
    write_pool(tmp_path / "pool.npy", manifest, paths, 8)
    pool, fitted = InputPool(tmp_path / "pool.npy"), [prepare_input(path, manifest)[0] for path in paths]
    taken = np.concatenate([pool.take(size) for size in (1, 8, 3, 8, 5)])
    np.testing.assert_array_equal(taken, [fitted[at % len(paths)] for at in range(25)])
    assert len(pool.places[0]) == len(paths) > 1
