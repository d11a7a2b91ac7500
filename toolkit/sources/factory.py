"""`file.py:factory` and `package.module:factory`: a function that returns the model."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from toolkit.errors import BadInput, summarise
from toolkit.sources.source import Source, keypoint_shape, label_names


def load_factory(model: str, has_weights: bool) -> Source:
    place, _, name = model.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise BadInput(f"{place} does not exist. Check the path before the colon.")
    # Seeded, so that random initial weights are the same in every process that builds the model.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            code = _import(place)
        except Exception as error:
            raise BadInput(f"Importing {place} failed: {summarise(error)}. Fix that first.") from error
        if not callable(factory := getattr(code, name, None)):
            own = [
                key for key, value in vars(code).items() if getattr(value, "__module__", "") == code.__name__
            ]
            choices = ", ".join(key for key in own if not key.startswith("_")) or "nothing"
            raise BadInput(f"{place} has no function {name!r}. It defines {choices}.")
        arguments = _torchvision_arguments(factory, has_weights)
        try:
            module = factory if isinstance(factory, torch.nn.Module) else factory(**arguments)
        except Exception as error:
            raise BadInput(
                f"{name}() failed: {summarise(error)}. It must build the model with no arguments."
            ) from error
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"{name}() returned a {type(module).__name__}. Make it return a torch.nn.Module.")
    definition = name.encode() + (Path(code.__file__).read_bytes() if code.__file__ else b"")
    # torch.compile and DataParallel change how a model runs, not what it computes.
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    names = getattr(module, "names", None)
    if arguments.get("weights"):
        names = arguments["weights"].meta.get("categories")
    return Source(
        module,
        definition,
        labels=label_names(names),
        keypoints=keypoint_shape(getattr(module, "kpt_shape", None)),
    )


def _torchvision_arguments(factory: object, has_weights: bool) -> dict[str, Any]:
    """With no arguments, torchvision's builders download a backbone and leave the detector random."""
    if not getattr(factory, "__module__", "").startswith("torchvision.models.detection"):
        return {}
    if has_weights:
        return {"weights": None, "weights_backbone": None}
    return {"weights": importlib.import_module("torchvision.models").get_model_weights(factory).DEFAULT}


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    # As when Python runs a script: its neighbours can be imported.
    make_importable(Path(place).resolve().parent if is_file else Path.cwd())
    if not is_file:
        return importlib.import_module(place)
    name = f"wtk_model_{Path(place).stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, place)
    assert spec
    code = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the text: cached bytecode misses an edit made within the same second.
    exec(compile(Path(place).read_bytes(), place, "exec"), vars(code))
    return code
