"""Detection models from the Hugging Face hub, or saved by `save_pretrained`."""

import functools
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.package.literals import Head
from toolkit.sources import huggingface_processor as processor
from toolkit.sources.boxes import image_limits
from toolkit.sources.source import CANVAS_BOXES, OwnLibrary, Source, label_names, unsupported

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Family:
    head: Head
    processing: Mapping[str, Any]
    heeds_mask: bool = False
    max_detections: int | None = None


# Guessing how a family scores its classes would be quietly wrong, so others are refused.
_FAMILIES = {
    **dict.fromkeys(["detr", "table-transformer"], _Family("detr", processor.DETR, heeds_mask=True)),
    "yolos": _Family("detr", processor.DETR),
    **dict.fromkeys(
        ["conditional_detr", "dab-detr", "deformable_detr", "lw_detr"],
        _Family("detr-sigmoid", processor.DETR, heeds_mask=True, max_detections=100),
    ),
    **dict.fromkeys(
        ["rt_detr", "rt_detr_v2", "d_fine", "deimv2"], _Family("detr-sigmoid", processor.RT_DETR)
    ),
    "rf_detr": _Family("detr-sigmoid", processor.DETR, heeds_mask=True),
}
_INSTALL = "Install the huggingface extra: pip install transformers timm"


class _Predictions(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, heeds_mask: bool, has_canvas_boxes: bool) -> None:
        super().__init__()
        self.model, self.heeds_mask, self.has_canvas_boxes = model, heeds_mask, has_canvas_boxes

    def forward(self, pixels: torch.Tensor, mask: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        if mask is None or not self.heeds_mask:
            output = self.model(pixel_values=pixels)
            boxes = output.pred_boxes
        else:
            output = self.model(pixel_values=pixels, pixel_mask=mask)
            # With a mask, its boxes are usually shares of the image and not of the canvas.
            canvas = mask.new_tensor([int(mask.shape[2]), int(mask.shape[1])] * 2)
            boxes = output.pred_boxes * (image_limits(mask) / canvas)
        as_they_are = {CANVAS_BOXES: output.pred_boxes} if self.has_canvas_boxes else {}
        return {"logits": output.logits, "pred_boxes": boxes, **as_they_are}


def load_huggingface(name: str) -> Source:
    try:
        import transformers
    except ImportError as error:
        raise Unavailable(
            f"{name} is a Hugging Face model, and transformers is missing. {_INSTALL}"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = _model(transformers, name)
    except BadInput:
        raise
    except ImportError as error:
        raise Unavailable(f"{name} needs a missing library ({summarise(error)}). {_INSTALL}") from error
    except Exception as error:
        if status := _http_status(error):
            remedy = "Check the name. For a private or gated model, get access and run hf auth login."
            kind = BadInput if status < 429 else Unavailable
            raise kind(
                f"{name} is no file or folder, and the hub answered HTTP {status} for it. "
                f"{remedy if kind is BadInput else 'Try again later.'}"
            ) from error
        raise BadInput(
            f"{name} cannot be loaded as a Hugging Face model ({summarise(error)}). "
            "Check the name or path, and for a hub model the network."
        ) from error
    settings = _processing(transformers, name)
    family = _FAMILIES[model.config.model_type]
    definition = json.dumps([model.config.to_diff_dict(), settings], sort_keys=True, default=str).encode()
    start = functools.partial(processor.start, name, model, family.heeds_mask)
    source = Source(model, definition, library=OwnLibrary("transformers", start) if settings else None)
    source = processor.with_processing(source, settings, family.processing)
    return replace(source, has_canvas_boxes=source.has_canvas_boxes and family.heeds_mask)


def _http_status(error: BaseException | None) -> int | None:
    """transformers reports a refusal as a lost connection, with the server's answer among the causes."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _http_status(error.__cause__)


def adapt(source: Source) -> Source:
    """Also for a factory that returns one of these models, or a wrapper that passes on its logits."""
    model: Any = next((part for part in source.module.modules() if _is_detector(part)), None)
    if model is None:
        return source
    config = model.config
    family = _FAMILIES[config.model_type]
    if model is not source.module:
        return replace(source, logits=family.head)
    return replace(
        source,
        module=_Predictions(model, family.heeds_mask, source.has_canvas_boxes),
        takes_mask=True,
        head=family.head,
        # With no size, no processor came with it.
        usually_normalised=config.model_type
        if family.processing["do_normalize"] and source.size is None
        else None,
        labels=label_names(config.id2label),
        max_detections=family.max_detections,
    )


def _is_detector(module: torch.nn.Module) -> bool:
    family = getattr(getattr(module, "config", None), "model_type", None)
    return family in _FAMILIES and type(module).__name__.endswith("ForObjectDetection")


def _model(transformers: ModuleType, name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if any("Segmentation" in kind for kind in config.architectures or ()):
        raise unsupported(name, "masks")
    if config.model_type not in _FAMILIES:
        raise BadInput(
            f"{name} is a {config.model_type} model, and wtk knows these detectors: {', '.join(_FAMILIES)}. "
            "Wrap it in a file.py:factory and give --head."
        )
    model, loading = transformers.AutoModelForObjectDetection.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if missing := sorted(loading["missing_keys"]):
        raise BadInput(
            f"{name} lacks {len(missing)} of the detector's tensors, such as {missing[0]}, "
            "which would be left random. Use a checkpoint saved from the ForObjectDetection class."
        )
    return model


def _processing(transformers: ModuleType, name: str) -> dict[str, Any]:
    try:
        return transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        log.warning("%s has no preprocessor_config.json; assuming its family's usual normalisation.", name)
        return {}
