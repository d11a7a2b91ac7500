"""wtk's kernels, compiled for the CPU. The tests marked gpu run the PTX."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.gpu.host import upload_to_host
from toolkit.runtime.gpu import kernels

_KERNELS = []


@functools.cache
def _compile(file, name):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "kernel.so"), kernels.FOLDER / file
        names = [
            f'-DSOURCE="{source}"',
            f"-DKERNEL={name}",
            f"-DWAITS={int('__syncthreads' in source.read_text())}",
        ]
        command = ["c++", "-O2", "-ffp-contract=off", "-shared", "-fPIC", *names, "-o", library]
        subprocess.run([*command, Path(__file__).with_suffix(".cpp")], check=True)
        return ctypes.CDLL(str(library)).launch


class HostStream(nullcontext):
    handle = context = 0

    def __init__(self):
        super().__init__()
        self.blocks = []

    def kernel(self, ptx, name):
        _KERNELS.append((name, _compile(ptx.split(b" from ")[1].split(b",")[0].decode(), name)))
        return len(_KERNELS) - 1

    def event(self):
        return 0

    def pinned_memory(self, size):
        self.blocks.append(np.full(size, 0xAB, np.uint8))
        return self.blocks[-1]

    def device_memory(self, size):
        return self.pinned_memory(size).ctypes.data


def launch_kernel(number, columns, rows, depth, width, height, _z, _shared, _stream, fields, _extra):
    kernel, launch = _KERNELS[number]
    # Its threads stride over a block's work, so one of them does it all, and far sooner.
    launch(
        columns, rows, depth, 1 if kernel == "weigh_prototypes" else width, height, ctypes.c_void_p(fields)
    )


def emulate(patch):
    """Returns a record of the copies."""

    def otherwise(name, *arguments):
        if name == "cuLaunchKernel":
            launch_kernel(*arguments)
        return name not in ("cuLaunchKernel", "cuStreamSynchronize")

    return upload_to_host(patch, otherwise)
