"""Feeding an engine as its model is fed, and decoding its outputs as the model's are."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from toolkit.compare.given.ports import GivenEngine, Port, places_of
from toolkit.errors import BadInput
from toolkit.export.layouts.finished import Finished
from toolkit.export.layouts.layout import Misfit
from toolkit.export.module import reassemble
from toolkit.package.manifest import Manifest, Variant
from toolkit.package.origins import located
from toolkit.runtime.nms import Final, finish
from toolkit.runtime.tasks import task_of
from toolkit.sources.boxes import image_limits
from toolkit.sources.source import Source
from toolkit.sources.ultralytics import RtDetr, rt_detr_rows

NamedTensors = Mapping[str, Tensor]


def source_for(manifest: Manifest) -> Source:
    """The model is loaded only where it may be read in ways that the manifest does not record."""
    if manifest.head != "boxes" and not (manifest.layout.box_format and not manifest.has_torch):
        return Source(torch.nn.Identity(), b"", max_detections=manifest.max_detections)
    from toolkit.sources.loading import load_source

    return load_source(located(manifest))


class Translation:
    """At one input size. An engine may be built from wtk's graph, from the network, or from that with NMS."""

    def __init__(
        self, engine: GivenEngine, manifest: Manifest, variant: Variant, source: Source, device: str
    ) -> None:
        assert variant.canvas
        self._engine, self._canvas, self._device = engine, variant.canvas, device
        self._rt_detr = source.module if isinstance(source.module, RtDetr) else None
        self._normalises_itself = source.original is not None
        form = manifest.layout.box_format or "xyxy"
        self._finished = Finished(variant.canvas, "yxyx" if form.startswith("yxyx") else "xyxy")
        if source.cut and manifest.head != "boxes":
            # Ultralytics' head gives corners only where its own NMS follows.
            manifest = manifest.model_copy(
                update={"layout": manifest.layout.model_copy(update={"box_format": None})}
            )
        self._pipeline = reassemble(source, manifest, variant)
        self._pipeline.network = torch.nn.Identity()
        self._pipeline.to(device)
        image, outputs = engine.image, engine.outputs
        is_fed_alike = (image.name, image.dtype) == (
            variant.input.name,
            variant.input.dtype,
        ) and image.may_be(variant.input)
        self._is_own_graph = is_fed_alike and {each.name for each in outputs} == {
            each.name for each in variant.outputs
        }
        self._specs = (
            variant.outputs if self._is_own_graph or manifest.head == "raw" else variant.decoded_from
        )
        self._reads = (
            [outputs[0].name] if self._rt_detr and not self._is_own_graph else places_of(self._specs, outputs)
        )
        task = task_of(manifest.head)
        if self._reads is None and (task.field or not task.has_boxes):
            raise self._unread("wtk reads an engine with NMS inside only for plain boxes")
        if not self._is_own_graph and image.channels != (1 if variant.canvas.grey else 3):
            raise BadInput(f"{engine.path} takes {image}, and the model other channels. Give its own model.")

    @property
    def has_own_nms(self) -> bool:
        return self._reads is None

    def feed(self, images: Tensor) -> dict[str, Tensor]:
        """From uint8 RGB on the canvas."""
        if self._is_own_graph:
            return {self._engine.image.name: images}
        pixels, *masks = self._pipeline.feed(images)
        return {
            port.name: self._input(port, images, pixels, masks).to(getattr(torch, port.dtype)).contiguous()
            for port in self._engine.inputs
        }

    def _input(self, port: Port, images: Tensor, pixels: Tensor, masks: Sequence[Tensor]) -> Tensor:
        canvas, count = self._canvas, len(images)
        if port.is_sizes:
            return pixels.new_tensor([canvas.width, canvas.height]).repeat(count, 1)
        if port.is_mask:
            mask = masks[0] if masks else pixels.new_ones(count, *canvas.size)
            # Some exporters fix it at a size of their own, which the model scales anyway.
            size = [side if side > 0 else own for side, own in zip(port.shape[1:], canvas.size, strict=True)]
            return functional.interpolate(mask[:, None], size)[:, 0]
        if self._normalises_itself:
            pixels = images.permute(0, 3, 1, 2) / 255
        if port.dtype == "uint8":  # it does the rest itself
            mean, std = (
                each.flip(1) if canvas.bgr else each for each in (self._pipeline.mean, self._pipeline.std)
            )
            pixels = (pixels * std[:, : port.channels] + mean[:, : port.channels]).round()
        return pixels.permute(0, 2, 3, 1) if port.has_channels_last else pixels

    def decode(self, outputs: NamedTensors, feed: NamedTensors) -> list[Tensor]:
        """What wtk's own graph would give, or else one table of finished boxes."""
        if self._reads is None:
            try:
                images = len(feed[self._engine.image.name])
                rows = self._finished.rows({name: each.cpu() for name, each in outputs.items()}, images)
            except Misfit as why:
                raise self._unread(str(why)) from None
            return [rows.nan_to_num(0, 0, 0)]
        read = [outputs[name] for name in self._reads]
        shapes = [tuple(each.shape[1:]) for each in read]
        if not self._rt_detr and shapes != [each.shape for each in self._specs]:
            raise self._unread(f"its dynamic sides come out as {shapes}")
        if not self._is_own_graph:
            read = [*self._pipeline.finish(self._as_the_models(read, feed))]
        return [each.nan_to_num(0, 0, 0) if each.is_floating_point() else each for each in read]

    def _as_the_models(self, read: list[Tensor], feed: NamedTensors) -> list[Tensor]:
        """With the steps that wtk's adapter for the family adds."""
        if self._rt_detr:
            return [rt_detr_rows(read[0].float(), self._canvas.size, self._rt_detr.has_labels)]
        masks = [feed[port.name].float() for port in self._engine.inputs if port.is_mask]
        if masks and self._specs[-1].name == "pred_boxes":
            extent = masks[0].new_tensor([masks[0].shape[2], masks[0].shape[1]] * 2)
            return [*read[:-1], read[-1] * image_limits(masks[0]) / extent]
        return read

    def results(
        self, runs: Sequence[Sequence[np.ndarray]], thresholds: Sequence[float]
    ) -> Sequence[np.ndarray] | Final:
        """From what `decode` gave for each run. Boxes that the engine has finished get no second NMS."""
        if self._reads is not None:
            return runs[0] if len(runs) == 1 else [np.concatenate(parts) for parts in zip(*runs, strict=True)]
        most = max(rows.shape[1] for (rows,) in runs)
        rows = np.concatenate([np.pad(rows, [(0, 0), (0, most - rows.shape[1]), (0, 0)]) for (rows,) in runs])
        rows = np.take_along_axis(rows, np.argsort(-rows[..., 4:5], axis=1, kind="stable"), axis=1)
        return finish([rows[..., :4], rows[..., 4], rows[..., 5].astype(np.int32)], None, thresholds)

    def warm(self, count: int) -> None:
        """So that PyTorch's first calls do not count against the engine."""
        shape = (
            (count, *self._canvas.size, 3)
            if self._pipeline.decoder
            else (count, self._engine.image.channels, *self._canvas.size)
        )
        feed = self.feed(
            torch.zeros(shape, dtype=torch.uint8 if self._pipeline.decoder else torch.float32).to(
                self._device
            )
        )
        if self._reads and not self._rt_detr:
            types = {port.name: getattr(torch, port.dtype) for port in self._engine.outputs}
            outputs = {
                name: torch.zeros(
                    count, *(side or 1 for side in spec.shape), dtype=types[name], device=self._device
                )
                for name, spec in zip(self._reads, self._specs, strict=True)
            }
            self.decode(outputs, feed)[0].cpu()

    def _unread(self, why: str) -> BadInput:
        own = ", ".join(f"{each.name} {[-1, *each.shape]}" for each in self._specs)
        return BadInput(
            f"{self._engine.path} gives {', '.join(map(str, self._engine.outputs))}, and the model {own}: "
            f"{why}. Give the model that the engine was built from, or build the engine without NMS."
        )
