"""Host memory in place of the GPU's, to test bookkeeping. It proves nothing about a backend."""

import ctypes
import functools
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from toolkit.runtime.backends import graph_runner
from toolkit.runtime.gpu import buffers, calls, copier, cuda, kernels, memory, nms, resizing, uploading

_ARGUMENTS = {"cuLaunchKernel": 11, "cuStreamWaitEvent": 3, "cuStreamSynchronize": 1, "cuEventSynchronize": 1}
_ARGUMENTS |= {"cuCtxPushCurrent": 1, "cuCtxPopCurrent": 1}
_ARGUMENTS |= dict.fromkeys(["cuEventRecord", "cuGraphLaunch", "cuMemHostGetFlags"], 2)


def called_from_c(function):
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * function.__code__.co_argcount)
    (wrapped := signature(lambda *arguments: function(*arguments) or 0)).__name__ = function.__name__
    return wrapped


def call_back(patch, answer):
    """Have calls.c's calls of the driver reach `answer`, which gives a status."""

    @functools.cache
    def entry_point(symbol):
        name = symbol.removesuffix("_v2")
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * _ARGUMENTS.get(name, 4))
        function = signature(lambda *arguments: answer(name, *arguments))
        function.__name__ = name
        return function

    patch.setattr(cuda, "entry_point", entry_point)
    for module in calls, buffers, copier, graph_runner, kernels, nms, resizing, uploading:
        patch.setattr(module, "driver", lambda symbol: calls.address_of(entry_point(symbol)))


def upload_to_host(patch, otherwise=lambda name, *arguments: 1):
    """Returns a record of the uploads. Its `status` is what the driver answers."""
    uploads = SimpleNamespace(names=[], sources=[], sizes=[], status=0)

    def answer(name, *arguments):
        if name not in ("cuMemcpyHtoDAsync", "cuMemcpyDtoDAsync"):
            return otherwise(name, *arguments)
        target, source, size, _ = arguments
        uploads.names.append(name)
        uploads.sources.append(source)
        uploads.sizes.append(size)
        ctypes.memmove(target, source, size)
        return uploads.status

    call_back(patch, answer)
    patch.setattr(cuda, "call", lambda name, *arguments: cuda.check(name, answer(name, *arguments)))
    patch.setattr(uploading, "cores", lambda: 4)
    return uploads


def slabs_on_host(patch, stream, size):
    """Pools take slabs of this size, and `stream.blocks` lists them."""

    def call(name, argument):
        return stream.device_memory(argument) if name == "cuMemAlloc" else None

    patch.setattr(memory, "cuda", SimpleNamespace(context=nullcontext, call=call))
    patch.setattr(memory, "SLAB_BYTES", size)


def at_once(add, *arguments):
    with calls.Calls() as added:
        return add(added, *arguments)


def require_copier():
    if not copier.library():
        pytest.skip("wtk was installed without a C compiler")


class HostDriver:
    """The driver calls of a `GraphRunner`. As on a GPU, a stream's work runs only once it is waited for."""

    CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    CUresult = staticmethod(lambda status: SimpleNamespace(name=f"ERROR_{status}"))

    def __init__(self, patch):
        self.memory, self.queues, self.events, self.depth = {}, {}, {}, 0
        patch.setattr(cuda, "_driver", lambda: self)
        patch.setattr(cuda, "primary_context", lambda gpu: 1)
        call_back(patch, lambda name, *arguments: getattr(self, name)(*arguments)[0])
        patch.setattr(copier, "library", lambda: None)

    def __getattr__(self, name):
        return lambda *arguments: self.answer(name, *arguments) or (0,)

    def answer(self, name, *arguments):
        match name, arguments:
            case "cuCtxPushCurrent" | "cuCtxPopCurrent", _:
                self.depth += 1 if "Push" in name else -1
            case _ if not self.depth:
                return (201,)  # no context
            case "cuMemAlloc" | "cuMemHostAlloc", (size, *_):
                block = np.full(size, 0xAB, np.uint8)
                self.memory[block.ctypes.data] = block
                return 0, block.ctypes.data
            case "cuMemFree" | "cuMemFreeHost", (address,):
                assert not any(self.queues.values()), "memory was freed under queued work"
                del self.memory[address]
            case "cuStreamCreate", _:
                self.queues[len(self.queues) + 1] = []
                return 0, len(self.queues)
            case "cuEventCreate", _:
                self.events[len(self.events) + 1] = None
                return 0, len(self.events)
            case "cuMemsetD8Async", (address, value, size, stream):
                self.queues[stream].append(lambda: ctypes.memset(address, value, size))
            case "cuMemcpyHtoDAsync", (target, source, size, stream):
                content = ctypes.string_at(source, size)  # pageable memory is read before the call returns
                self.queues[stream].append(lambda: ctypes.memmove(target, content, size))
            case "cuMemcpyDtoHAsync" | "cuMemcpyDtoDAsync", (target, source, size, stream):
                self.queues[stream].append(lambda: ctypes.memmove(target, source, size))
            case "cuEventRecord", (event, stream):
                self.queues[stream].append(marker := lambda: None)
                self.events[event] = self.queues[stream], marker
            case "cuEventSynchronize", (event,):
                queue, marker = self.events[event]
                while marker in queue:
                    queue.pop(0)()
            case "cuStreamSynchronize", (stream,):
                while self.queues[stream]:
                    self.queues[stream].pop(0)()
            case "cuModuleLoadData", _:
                return (218,)  # no kernels here


def device_array(binding):
    """A binding's device memory, which under `HostDriver` is the host's."""
    content = (ctypes.c_uint8 * binding.host.nbytes).from_address(binding.address)
    return np.frombuffer(content, binding.host.dtype).reshape(binding.host.shape)
