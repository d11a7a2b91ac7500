"""wtk's own CUDA kernels, which ship as PTX. Each takes one struct of 8-byte fields."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.runtime.gpu import cuda

FOLDER = Path(__file__).parent


class Kernel:
    def __init__(self, stream: cuda.Stream, file: str, name: str, fields: int) -> None:
        self._function = stream.kernel((FOLDER / f"{file}.ptx").read_bytes(), name)
        self._struct = np.zeros(fields, np.int64)
        self._arguments = np.array([self._struct.ctypes.data], np.uint64)
        self._address = self._arguments.ctypes.data

    def launch(
        self, fields: Sequence[int], grid: tuple[int, int, int], block: tuple[int, int], handle: int
    ) -> None:
        self._struct[: len(fields)] = fields
        cuda.call("cuLaunchKernel", self._function, *grid, *block, 1, 0, handle, self._address, 0)
