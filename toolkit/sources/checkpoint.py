"""Reading checkpoint files. Nothing but tensors is unpickled unless the user says so."""

import logging
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.errors import BadInput, summarise
from toolkit.sources.bad_downloads import refuse_impostor, truncated
from toolkit.sources.factory import make_importable
from toolkit.sources.source import Source, label_names
from toolkit.system.files import sha256

log = logging.getLogger(__name__)


def read_checkpoint(path: Path, trust_pickle: bool) -> Any:
    refuse_impostor(path)
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return _read_safetensors(path)
    if not start.startswith((b"PK", b"\x80")):
        raise BadInput(f"{path} is not a checkpoint, TorchScript file or exported program. Check the path.")
    if trust_pickle:
        make_importable(Path.cwd())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=not trust_pickle)
    except ModuleNotFoundError as error:
        raise BadInput(
            f"{path} was pickled with the module {error.name!r}, which is missing here. "
            "Install it, or run wtk from the folder of the code that saved the file."
        ) from error
    except Exception as error:
        if isinstance(error, EOFError) or re.search("unexpected EOF|truncated", str(error)):
            raise truncated(path) from error
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            raise untrusted(path, named[1] if named else "Python objects") from error
        raise BadInput(f"{path} cannot be read ({summarise(error)}). Save or download it again.") from error


def untrusted(path: Path, what: str) -> BadInput:
    return BadInput(
        f"{path} holds more than tensors ({what}), and unpickling that can run code. "
        "If you trust where it came from, add --trust-pickle."
    )


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        if re.search("incomplete|header ?length", str(error), re.IGNORECASE):
            raise truncated(path) from error
        raise BadInput(f"{path} is a damaged safetensors file ({error}). Download it again.") from error


def load_pickled_model(path: Path, trust_pickle: bool) -> Source:
    """A whole module saved with `torch.save`, alone or under the keys that Ultralytics and YOLOv5 use."""
    content = read_checkpoint(path, trust_pickle)
    saved = content if isinstance(content, Mapping) else {"model": content}
    key = next((key for key in ("ema", "model") if isinstance(saved.get(key), torch.nn.Module)), None)
    if key is None:
        raise BadInput(
            f"{path} holds weights but no model. Name the code that builds it: "
            f"wtk export file.py:factory --weights {path}"
        )
    if key == "ema":
        log.info("Using the EMA model in %s.", path.name)
    module = saved[key]
    arguments = saved.get("train_args") or saved.get("opt")
    side = arguments.get("imgsz") if isinstance(arguments, Mapping) else None
    return Source(
        module,
        sha256(path).encode(),
        size=(side, side) if isinstance(side, int) else None,
        labels=label_names(getattr(module, "names", None)),
    )
