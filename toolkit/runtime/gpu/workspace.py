"""What the input sizes of one lane share on the GPU."""

import functools
from typing import Any

from toolkit.runtime.gpu.cuda import FIRST_GPU, Stream


class Workspace:
    """Every size runs on one stream, so no two use the scratch memory at once."""

    def __init__(self, gpu: int = FIRST_GPU) -> None:
        self.gpu = gpu
        self.scratch_bytes = 0  # the most that any size needs; settled before the first use of `scratch`
        self.graph_pool: Any = None  # PyTorch's form of scratch memory
        self._users = 0

    @functools.cached_property
    def _stream(self) -> Stream:
        return Stream(self.gpu)

    @functools.cached_property
    def scratch(self) -> int:
        return self._stream.device_memory(self.scratch_bytes)

    def join(self) -> Stream:
        self._users += 1
        return self._stream

    def leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._stream.close()
