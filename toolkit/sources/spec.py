"""What kind of thing a MODEL argument names. Cheap: nothing heavy is imported."""

import re
from pathlib import Path
from typing import Literal

from toolkit.errors import BadInput

ModelKind = Literal["factory", "file", "huggingface"]

_FILE_SUFFIXES = {".pt", ".pth", ".pt2", ".ts", ".torchscript", ".onnx", ".safetensors", ".ckpt", ".bin"}
_FORMS = "Give a Hugging Face name or folder, a model file, file.py:factory or package.module:factory."


def classify(model: str) -> ModelKind:
    path = Path(model)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise BadInput(f"{model} is a folder without a Hugging Face config.json. {_FORMS}")
        return "huggingface"
    if path.suffix == ".py":
        raise BadInput(f"{model} does not say which function builds the model. Write {model}:function.")
    if path.is_file():
        return "file"
    if re.fullmatch(r"(.+\.py|[\w.]+):\w+", model):
        return "factory"
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and path.suffix not in _FILE_SUFFIXES:
        return "huggingface"
    raise BadInput(f"{model} does not exist. {_FORMS}")


def absolute(model: str) -> str:
    """The same model, named so that it is found from any working folder."""
    if classify(model) == "factory":
        place, _, function = model.rpartition(":")
        return f"{Path(place).resolve()}:{function}" if place.endswith(".py") else model
    return str(Path(model).resolve()) if Path(model).exists() else model


def short_name(model: str) -> str:
    if classify(model) == "factory":
        place, _, function = model.rpartition(":")
        return f"{Path(place.removesuffix('.py')).name}-{function}"
    path = Path(model)
    return path.stem if path.is_file() else path.resolve().name
