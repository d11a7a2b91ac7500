import sys
from types import SimpleNamespace

from toolkit.runtime.backends.trt_library import import_library


def test_tensorrts_plugins_are_registered_before_any_engine_is_loaded(monkeypatch):
    calls = []
    module = SimpleNamespace(
        __version__="10.14.1", ILogger=object, init_libnvinfer_plugins=lambda *given: calls.append(given)
    )
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    library = import_library.__wrapped__("tensorrt")
    assert calls == [(library.logger, "")]
