"""Execution contexts that bring no memory of their own, and TensorRT-RTX's cache of their kernels."""

import io
import threading
import zipfile
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from toolkit.runtime.cuda import current

if TYPE_CHECKING:
    from toolkit.runtime.trt_library import TensorRT

_ZIP = b"PK\3\4"


class Contexts:
    """Each profile has a cache of its own: RTX reads one on a single core, at 20 MB/s."""

    def __init__(self, library: "TensorRT", engine: Any) -> None:
        self._library, self._engine = library, engine
        self._configs: dict[int, tuple[Any, Any]] = {}  # each with its cache, by profile
        self._reading: dict[int, Future[bool]] = {}
        self._first_kernels: bytes | None = None

    def create(self, profile: int = 0) -> Any:
        """A context to use with `profile`, which the caller still has to select."""
        if not self._library.compiles_at_load:
            return self._engine.create_execution_context(self._user_managed)
        if profile in self._reading:
            self._reading[profile].result()
        is_new = profile not in self._configs
        config, cache = self._config(profile)
        if is_new and self._first_kernels:
            cache.deserialize(self._first_kernels)
        context = self._engine.create_execution_context(config)
        # Every context starts on profile 0, whose kernels should be compiled only once.
        if is_new and context is not None and not self._first_kernels:
            self._first_kernels = None if (kernels := cache.serialize()) is None else bytes(kernels)
        return context

    @property
    def _user_managed(self) -> Any:
        return self._library.module.ExecutionContextAllocationStrategy.USER_MANAGED

    def _config(self, profile: int) -> tuple[Any, Any]:
        if profile not in self._configs:
            config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._user_managed)
            # LAZY would run slow kernels first, and a CUDA graph would keep them for good.
            eager = self._library.module.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            cache = config.create_runtime_cache()
            config.set_runtime_cache(cache)
            self._configs[profile] = config, cache
        return self._configs[profile]

    def load_kernels(self, content: bytes, profiles: Iterable[int] | None = None) -> bool:
        """Whether the cache fits this machine. Those of later `profiles` are still being read on return."""
        if not self._library.compiles_at_load:
            return False
        wanted = sorted(range(self._engine.num_optimization_profiles) if profiles is None else set(profiles))
        if not content.startswith(_ZIP):  # RTX's own format: one cache for all profiles
            shared = self._config(0)
            self._configs = dict.fromkeys(range(self._engine.num_optimization_profiles), shared)
            return bool(shared[1].deserialize(content))
        archive = zipfile.ZipFile(io.BytesIO(content))
        if not {str(profile) for profile in wanted} <= set(archive.namelist()):
            return False
        for profile in wanted:
            self._reading[profile] = _read(archive, str(profile), self._config(profile)[1])
        if self._reading[wanted[0]].result():
            return True
        self.wait()
        self._configs.clear()
        return False

    def wait(self) -> None:
        """Until no cache is being read, after which the engine may be freed."""
        for reading in self._reading.values():
            reading.exception()

    def save_kernels(self) -> bytes | None:
        self.wait()
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for profile, (_, cache) in self._configs.items():
                if (kernels := cache.serialize()) is None:
                    return None
                archive.writestr(zipfile.ZipInfo(str(profile)), bytes(kernels))
        return content.getvalue() if self._configs else None


def _read(archive: zipfile.ZipFile, name: str, cache: Any) -> Future[bool]:
    """On a plain thread: an executor takes no work once the program's main thread has returned."""
    fits: Future[bool] = Future()

    def read() -> None:
        try:
            with current():
                fits.set_result(bool(cache.deserialize(archive.read(name))))
        except Exception as error:
            fits.set_exception(error)

    threading.Thread(target=read, name="wtk-kernels").start()
    return fits
