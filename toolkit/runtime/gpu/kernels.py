"""wtk's own CUDA kernels, which ship as PTX. Each takes one struct of 8-byte fields."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls, driver

FOLDER = Path(__file__).parent


class Kernel:
    def __init__(self, stream: cuda.Stream, file: str, name: str, fields: int) -> None:
        self.function, self._fields = stream.kernel((FOLDER / f"{file}.ptx").read_bytes(), name), fields

    def arguments(self, calls: Calls, fields: Sequence[int]) -> int:
        """What `launch` takes. Kernels with the same struct can share it."""
        return calls.table([calls.table(fields, self._fields)])

    def launch(
        self, calls: Calls, arguments: int, grid: tuple[int, int, int], block: tuple[int, int], handle: int
    ) -> None:
        calls.add(driver("cuLaunchKernel"), self.function, *grid, *block, 1, 0, handle, arguments, 0)
