"""Loading a saved PyTorch program onto a device other than the one that it was traced on."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def load_script(path: Path, device: str, extra_files: dict[str, str] | None = None) -> torch.jit.ScriptModule:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and users still have the files
        return torch.jit.load(str(path), map_location=device, _extra_files=extra_files or {})


def script_constants(module: Any) -> Iterator[Any]:
    for part in module.modules():
        for name in part._c._method_names():
            yield from part._c._get_method(name).graph.findAllNodes("prim::Constant")


def retarget(module: torch.jit.ScriptModule, device: str) -> None:
    """A trace spells out the device of every tensor that the model creates; point those at `device`."""
    for node in script_constants(module):
        if node.hasAttribute("value") and node.output().type().kind() == "DeviceObjType":
            node.s_("value", device)


def _tuned(tensor: torch.Tensor, device: str, is_weight: bool, half: bool) -> torch.Tensor:
    tensor = tensor.to(device)
    if is_weight and half and tensor.is_floating_point():
        # Autocast would convert the weights again in every call. Channels-last pays only in FP16.
        tensor = tensor.half()
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
    return tensor


_LAYERS = {"aten::_convolution", "aten::conv2d", "aten::linear"}


def load_program(path: Path, device: str, half: bool) -> torch.nn.Module:
    """The package's frozen TorchScript or exported program. With `half`, run it under autocast."""
    if path.suffix == ".pt2":
        return runnable(torch.export.load(path), device)
    module = load_script(path, "cpu")
    retarget(module, device)
    for node in script_constants(module):
        if not node.hasAttribute("value") or node.kindOf("value") != "t":
            continue
        tensor, users = node.t("value"), {use.user.kind() for use in node.output().uses()}
        # Scalars stay on the host: shape arithmetic reads them, which would wait for the GPU.
        if tensor.ndim or "aten::where" in users:
            tensor = _tuned(tensor, device, users <= _LAYERS, half)
            node.t_("value", tensor)
            node.output().inferTypeFrom(tensor)
    if half:
        _cast_layer_inputs(module.graph)
    return module


def _cast_layer_inputs(graph: Any) -> None:
    """Autocast does not cover the convolution that tracing records on every device."""
    for layer in graph.findAllNodes("aten::_convolution"):
        cast = graph.create("aten::type_as", [layer.inputsAt(0), layer.inputsAt(1)])
        cast.insertBefore(layer)
        layer.replaceInput(0, cast.output())


def runnable(program: torch.export.ExportedProgram, device: str) -> torch.nn.Module:
    """An exported program as a module. Its guards on the batch size give way to wtk's own check."""
    from torch.export.passes import move_to_device_pass

    module = move_to_device_pass(program, device).module(check_guards=False)
    module._forward_pre_hooks.clear()
    # These pin each tensor's dtype to that of the export, which autocast changes.
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    ):
        module.graph.erase_node(node)
    module.recompile()
    return module
