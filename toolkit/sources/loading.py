"""Send each kind of model to its loader, then to its family's adapter."""

import logging
import zipfile
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.package.manifest import Recipe
from toolkit.sources import huggingface, torchvision, ultralytics
from toolkit.sources.bad_downloads import refuse_impostor
from toolkit.sources.checkpoint import load_pickled_model
from toolkit.sources.factory import load_factory
from toolkit.sources.pt2 import load_exported
from toolkit.sources.source import Source
from toolkit.sources.spec import classify
from toolkit.sources.torchscript import load_torchscript
from toolkit.sources.weights import load_weights

log = logging.getLogger(__name__)


def load_source(recipe: Recipe, device: str = "cpu") -> Source:
    """The model in FP32, in evaluation mode, on `device`."""
    match classify(recipe.model):
        case "factory":
            source = load_factory(recipe.model, has_weights=recipe.weights is not None)
        case "huggingface":
            source = huggingface.load_huggingface(recipe.model)
        case "file":
            source = _load_file(Path(recipe.model), recipe, device)
    is_pickle = Path(recipe.model).is_file() and not recipe.model.lower().endswith(".onnx")
    if recipe.trust_pickle and not (is_pickle or recipe.weights):
        log.warning("--trust-pickle has no effect here, since there is no checkpoint to unpickle.")
    source.module.float().eval()
    # Before any adapter wraps the model or fuses its layers, while the names are the checkpoint's.
    if recipe.weights:
        load_weights(source.module, Path(recipe.weights), recipe.trust_pickle)
    for family in (huggingface, torchvision, ultralytics):
        source = family.adapt(source)
    source.module.to(device).eval()
    return source


def _load_file(path: Path, recipe: Recipe, device: str) -> Source:
    refuse_impostor(path)
    if path.suffix.lower() in (".engine", ".plan", ".trt"):
        raise BadInput(
            f"{path} is a TensorRT engine, which holds no model to export. Measure it beside the checkpoint "
            f"or ONNX file that it was built from: wtk compare MODEL --engine {path}"
        )
    if path.suffix.lower() == ".onnx":
        if recipe.weights:
            raise BadInput(f"{path} has its weights built in. Drop --weights, or export the PyTorch model.")
        # Only here: its libraries would count against the cold start of PyTorch's plain rows.
        from toolkit.sources.onnx_file import load_onnx

        return load_onnx(path)
    members: list[str] = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    if any(name.endswith("/constants.pkl") for name in members):
        return load_torchscript(path, device)
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in members):
        return load_exported(path, members, device, recipe.trust_pickle)
    return load_pickled_model(path, recipe.trust_pickle)
