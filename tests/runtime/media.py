"""Files and clips made from the scenes."""

import io
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.support import scene


def jpeg(pixels, mode="RGB", orientation=None, **options):
    if orientation:
        (exif := Image.Exif())[274] = orientation
        options["exif"] = exif
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **{"quality": 95} | options)
    return file.getvalue()


def large(seed, scale=4):
    return scene(seed).pixels.repeat(scale, 0).repeat(scale, 1)


def write_clip(
    path,
    pictures,
    codec="h264",
    rotation=0,
    pixel_format="yuv420p",
    space=None,
    hflip=False,
    aspect=None,
    **options,
):
    """At 10 frames a second."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10, {"crf": "10", "x265-params": "log-level=none"})
        stream.height, stream.width, stream.pix_fmt = *pictures[0].shape[:2], pixel_format
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if space:
            stream.codec_context.colorspace = space
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        for index, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format=pixel_format, dst_colorspace=space)
            frame.pts, frame.time_base = index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
