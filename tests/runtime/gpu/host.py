"""Host memory in place of the GPU's, and a choice of copier."""

import ctypes
from types import SimpleNamespace

import pytest

from toolkit.runtime.gpu import copier, cuda, uploading


def upload_to_host(patch):
    """Returns a record of the uploads. Its `status` is what the driver answers."""
    uploads = SimpleNamespace(sources=[], sizes=[], status=0)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    def upload(target, source, size, handle):
        uploads.sources.append(source)
        uploads.sizes.append(size)
        ctypes.memmove(target, source, size)
        return uploads.status

    def call(name, *arguments):
        if name != "cuMemcpyHtoDAsync":
            raise cuda.CudaError(name)
        cuda.check(name, upload(*arguments))

    patch.setattr(cuda, "call", call)
    patch.setattr(cuda, "entry_point", lambda symbol: upload)
    patch.setattr(uploading, "cores", lambda: 4)
    return uploads


def use_copier(patch, kind):
    if kind == "python":
        patch.setattr(copier, "library", lambda: None)
    elif not copier.library():
        pytest.skip("wtk was installed without a C compiler")
