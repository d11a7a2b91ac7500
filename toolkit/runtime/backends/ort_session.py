"""ONNX Runtime sessions that never fall back to the CPU behind the user's back."""

import contextlib
import io
from collections import Counter
from pathlib import Path

import onnxruntime as ort

from toolkit.errors import Unavailable
from toolkit.runtime.gpu.cuda import preload

CUDA = "CUDAExecutionProvider"


def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    return options


def cpu_session(model: Path | bytes, optimise: bool = True, threads: int = 0) -> ort.InferenceSession:
    """With no `threads`, it takes every core."""
    options = _options()
    if threads:  # the other cores are in use, and a thread that spins would slow them
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Quantizers run as they are written. The INT8 kernels that would replace them saturate on many CPUs,
    # and results must be those that TensorRT would give.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the file's order, so that a value that is being watched is freed once it has been looked at.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
    return ort.InferenceSession(
        model if isinstance(model, bytes) else str(model),
        options,
        providers=["CPUExecutionProvider"],
        enable_fallback=False,
    )


def load_cuda_libraries() -> None:
    if CUDA not in ort.get_available_providers():
        raise Unavailable(
            "This ONNX Runtime has no CUDA provider. The two wheels overwrite each other, so run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    # preload_dlls alone looks only beside its own package.
    preload("cudart", "cublasLt", "cublas", "nvrtc", "curand", "cudnn")
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def cuda_session(model: Path, **provider_options: str) -> ort.InferenceSession:
    options = _options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(CUDA, provider_options)]
    session = ort.InferenceSession(str(model), options, providers=providers, enable_fallback=False)
    if CUDA not in session.get_providers():
        raise Unavailable(
            "ONNX Runtime could not start its CUDA provider and would run on the CPU. "
            "Install the libraries that it needs: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return session


def cpu_operators(session: ort.InferenceSession) -> dict[str, int]:
    """How many nodes of each operator a CUDA session left on the CPU."""
    parts = session.get_provider_graph_assignment_info()
    nodes = (node for part in parts if part.ep_name != CUDA for node in part.get_nodes())
    return dict(Counter(node.op_type for node in nodes).most_common())
