"""Filters and scales against the libraries that they stand in for."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support import noise
from toolkit.export.module import Padding
from toolkit.images.filters import resize
from toolkit.images.fitting import best_size, fit, place
from toolkit.package.manifest import Canvas

sides = st.one_of(st.integers(1, 9), st.integers(1, 300))
TORCHVISION = {"resize": "letterbox", "centred": False, "masked": True, "bounds": ((800, 1333), (1333, 800))}


@settings(deadline=None)
@given(sides, sides, sides, sides)
def test_the_opencv_filter_gives_opencvs_bytes(height, width, down, across):
    cv2, pixels = pytest.importorskip("cv2"), noise(height, width)
    expected = cv2.resize(pixels, (across, down))
    np.testing.assert_array_equal(resize(pixels, across, down, "opencv-linear"), expected)


@pytest.mark.parametrize("kind", ["box", "bilinear", "hamming", "bicubic", "lanczos"])
def test_pillows_filters_are_pillows(kind):
    expected = Image.fromarray(noise(107, 191)).resize((132, 74), Image.Resampling[kind.upper()])
    np.testing.assert_array_equal(resize(noise(107, 191), 132, 74, kind), expected)


@pytest.mark.parametrize(("kind", "mode"), [("opencv-linear", "bilinear"), ("nearest", "nearest-exact")])
def test_pytorchs_filters_are_matched_to_within_rounding(kind, mode):
    pixels = noise(107, 191)
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(planes, (74, 132), mode=mode)[0].permute(1, 2, 0)
    np.testing.assert_allclose(resize(pixels, 132, 74, kind), expected, atol=1)


@pytest.mark.parametrize(
    "shape", [(1080, 1920), (1920, 1080), (480, 640), (500, 500), (333, 500), (100, 900)]
)
@pytest.mark.parametrize("sizes", [[(800, 1333), (1333, 800)], [(1344, 1344)]])
def test_an_image_gets_the_size_that_torchvision_gives_it(shape, sizes):
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    expected = GeneralizedRCNNTransform(800, 1333, [0], [1]).eval().resize(torch.zeros(1, *shape))[0]
    height, width = sizes[best_size(*shape[::-1], sizes)]
    assert (
        place(*shape[::-1], Canvas(height=height, width=width, **TORCHVISION)).inner[::-1]
        == expected.shape[1:]
    )


@pytest.mark.parametrize("shape", [(30, 90), (90, 30), (40, 56), (1, 200)])
@pytest.mark.parametrize("grey", [0, 114, 255])
def test_the_graph_finds_the_padding_even_beside_a_flat_image(shape, grey):
    canvas = Canvas(height=40, width=56, **TORCHVISION)
    pixels, placement = fit(np.full((*shape, 3), grey, np.uint8), canvas)
    expected = np.zeros((1, 40, 56))
    expected[0, : placement.inner[1], : placement.inner[0]] = 1
    np.testing.assert_array_equal(Padding(canvas)(torch.from_numpy(pixels[None])), expected)


@pytest.mark.parametrize(
    ("shape", "chosen"),
    [
        ((1080, 1920), 0),
        ((640, 427), 1),
        ((100, 100), 2),
        ((320, 320), 2),
        ((321, 321), 3),
        ((4000, 4000), 3),
    ],
)
def test_an_image_goes_to_the_nearest_shape_and_then_to_the_smallest_that_holds_it(shape, chosen):
    assert best_size(*shape[::-1], [(384, 640), (640, 384), (320, 320), (640, 640)]) == chosen
