"""TorchScript files, repaired where tracing froze a device or half precision."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from toolkit.errors import BadInput, summarise
from toolkit.runtime.backends.torch_program import load_script, retarget, script_constants
from toolkit.sources.source import Source
from toolkit.sources.ultralytics import with_metadata
from toolkit.system.files import sha256

log = logging.getLogger(__name__)

_HALF, _FLOAT = 5, 6  # TorchScript's numbers for these dtypes


def load_torchscript(path: Path, device: str) -> Source:
    extra = {"config.txt": ""}
    try:
        module = load_script(path, device, extra)
    except Exception as error:
        raise BadInput(
            f"PyTorch cannot load {path} ({summarise(error)}). Save it again with this release of torch."
        ) from error
    if "forward" not in module._c._method_names():
        raise BadInput(f"{path} has no forward method. Trace or script the model's forward.")
    if any(
        getattr(part, "original_name", "") in ("SSD", "RetinaNet", "FCOS", "FasterRCNN")
        for part in module.modules()
    ):
        raise BadInput(
            f"{path} is a torchvision detector with its loops over images built in. "
            "Export the Python model instead: file.py:factory, with --weights."
        )
    retarget(module, device)
    if _widen(module):
        log.info("%s was traced in half precision; running it in FP32.", path.name)
    try:
        metadata = json.loads(extra["config.txt"])
    except (ValueError, RecursionError):
        metadata = {}
    return with_metadata(
        Source(module, sha256(path).encode()), metadata if isinstance(metadata, dict) else {}, path
    )


def _widen(module: torch.jit.ScriptModule) -> bool:
    """Turn FP16 constants and casts into FP32 ones, which `.float()` does not reach. Says if it was FP16."""
    was_half = any(parameter.dtype == torch.float16 for parameter in module.parameters())
    for node in list(script_constants(module)):
        kind = node.kindOf("value") if node.hasAttribute("value") else None
        if kind == "t" and node.t("value").dtype == torch.float16:
            node.t_("value", node.t("value").float())
            node.output().inferTypeFrom(node.t("value"))
            was_half = True
        elif kind == "i" and node.i("value") == _HALF:
            # The same constant may be a kernel size elsewhere.
            for use in [use for use in node.output().uses() if _argument_name(use) == "dtype"]:
                wide = node.owningBlock().addNode("prim::Constant", []).i_("value", _FLOAT)
                wide.output().setType(node.output().type())
                wide.moveBefore(node)
                use.user.replaceInput(use.offset, wide.output())
                was_half = True
    return was_half


def _argument_name(use: Any) -> str | None:
    if not use.user.kind().startswith("aten::") or use.user.schema() == "(no schema)":
        return None
    arguments = torch._C.parse_schema(use.user.schema()).arguments
    return arguments[use.offset].name if use.offset < len(arguments) else None
