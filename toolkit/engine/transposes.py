"""Keeps TensorRT-RTX from losing a transpose.

Where 1.6 fuses `a + a.T` into a reduction, it computes the column `a` once and uses that for both terms. NMS
adds its boxes' areas in this way, and at batch 1 its matrix product can become a reduction. A gather's input
is computed anew, so the transposed term is read through one. This changes the network and not the ONNX
file, so that it also mends packages that are already exported.
"""

from typing import Any

import numpy as np

from toolkit.runtime.engines import SAFE_CANDIDATES


def guard_transposes(trt: Any, network: Any) -> list[np.ndarray]:
    """Returns the gathers' indices. TensorRT does not copy them, so they must outlive the build."""
    elementwise = [layer for layer in network if layer.type == trt.LayerType.ELEMENTWISE]
    origins = {
        layer.get_output(0).name: layer.get_input(0).name
        for layer in network
        if layer.type == trt.LayerType.SHUFFLE
    }
    held = []
    for layer in elementwise:
        for side in 0, 1:
            row, column = layer.get_input(side), layer.get_input(1 - side)
            if origins.get(row.name) != column.name:
                continue
            shape = tuple(row.shape)
            if shape[-2:-1] == (1,) and 1 < shape[-1] < SAFE_CANDIDATES:
                held.append(np.arange(shape[-1], dtype=np.int32))
                indices = network.add_constant(shape[-1:], held[-1]).get_output(0)
                layer.set_input(side, network.add_gather(row, indices, len(shape) - 1).get_output(0))
    return held
