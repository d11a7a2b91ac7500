"""wtk's kernels, compiled for the CPU and run a thread at a time. The tests marked gpu run the PTX."""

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
from toolkit.runtime.gpu import cuda, kernels

_AS_LOOPS = """
#include <math.h>
#define __global__
#define __device__
#define __grid_constant__
#define __noinline__
#define __shared__ static
#define __syncthreads()
#define __popc __builtin_popcount
struct {{ int x, y, z; }} blockIdx, blockDim = {{1, 1, 1}}, threadIdx;
#include "{source}"
template <class T> void run(void (*kernel)(T), void** fields) {{ kernel(*(T*)*fields); }}
extern "C" void launch(int width, int height, int depth, void** fields) {{
    for (blockIdx.z = 0; blockIdx.z < depth; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < height; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < width; blockIdx.x++) run({name}, fields);
}}
"""


@functools.cache
def _compile(file, name):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with tempfile.TemporaryDirectory() as folder:
        library, code = Path(folder, "kernel.so"), _AS_LOOPS.format(source=kernels.FOLDER / file, name=name)
        command = ["c++", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=code, text=True, check=True)
        return ctypes.CDLL(str(library)).launch


class HostStream(nullcontext):
    def __init__(self):
        super().__init__()
        self.blocks = []

    def sibling(self):
        return 0

    def kernel(self, ptx, name):
        return name, _compile(ptx.split(b" from ")[1].split(b",")[0].decode(), name)

    def event(self):
        return None

    def pinned_memory(self, size):
        self.blocks.append(np.empty(size, np.uint8))
        return self.blocks[-1]

    def device_memory(self, size):
        return self.pinned_memory(size).ctypes.data


def emulate(patch):
    upload_to_host(patch)
    upload = cuda.call

    def call(name, *arguments):
        if name == "cuLaunchKernel":
            (kernel, launch), columns, rows, depth, width, height, _, _, _, fields, _ = arguments
            # These kernels' threads stride over a block's work, so one of them does it all.
            threads = 1 if kernel in ("finish", "weigh_prototypes") else width
            launch(columns * threads, rows * height, depth, ctypes.c_void_p(fields))
        elif name != "cuStreamSynchronize":
            upload(name, *arguments)

    patch.setattr(cuda, "call", call)
