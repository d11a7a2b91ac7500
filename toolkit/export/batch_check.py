"""Prove the batch axis: each image of a batch must get the result that PyTorch gives for it alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from toolkit.accuracy.matching import Agreement, Result, match_boxes, match_results
from toolkit.accuracy.reference import as_results
from toolkit.errors import BadInput, CheckFailed, summarise
from toolkit.export.assembly import Assembly
from toolkit.export.layouts.values import CONFIDENT
from toolkit.export.module import flatten
from toolkit.export.probing import check_images
from toolkit.export.trials import is_saturated
from toolkit.images.finding import ImageSource
from toolkit.images.fitting import normalise
from toolkit.package.manifest import TensorSpec
from toolkit.runtime.detections import Detections
from toolkit.runtime.nms import MOST_CANDIDATES
from toolkit.sources.boxes import image_limits
from toolkit.sources.source import Source

TRACED = 2  # a batch of 1 lets exporters take the batch for a constant
# Which images go into each trial. No size is the traced one, and the images change position.
TRIALS = ((4,), (2, 0, 3), (3, 4, 1, 2, 0))
SIZES = tuple(len(trial) for trial in TRIALS)

Run = Callable[[np.ndarray], Sequence[np.ndarray]]


@dataclass(frozen=True)
class SourceOutputs:
    """Different images, and what PyTorch makes of each on its own."""

    assembly: Assembly
    inputs: np.ndarray
    outputs: list[np.ndarray]
    dense: list[np.ndarray]

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return _specs(self.assembly.output_names, self.outputs)

    @property
    def dense_specs(self) -> tuple[TensorSpec, ...]:
        decoder = self.assembly.pipeline.decoder
        return _specs(decoder.reading.reads, self.dense) if decoder else ()

    @property
    def scores(self) -> torch.Tensor:
        """Of every candidate."""
        decoder = self.assembly.pipeline.decoder
        assert decoder
        return decoder.split(*(torch.from_numpy(each).float() for each in self.dense))[1]

    @property
    def is_saturated(self) -> bool:
        return self.assembly.reading.head != "raw" and is_saturated(self.scores, self.assembly.reading)

    def results(self, outputs: Sequence[np.ndarray]) -> list[Result]:
        reading, final = self.assembly.reading, outputs[: len(self.outputs)]
        return as_results(final, self.specs, reading.head, reading.rule, self.assembly.canvas)

    def agreement(self, outputs: Sequence[np.ndarray]) -> Agreement:
        """For the outputs of one batch of all the inputs."""
        return match_results(self.results(self.outputs), self.results(outputs))


def _specs(names: Sequence[str], arrays: Sequence[np.ndarray]) -> tuple[TensorSpec, ...]:
    named = zip(names, arrays, strict=True)
    return tuple(
        TensorSpec(name=name, dtype=array.dtype.name, shape=array.shape[1:]) for name, array in named
    )


def check_inputs(assembly: Assembly, images: ImageSource, least: int, most: int) -> Iterator[np.ndarray]:
    for fitted in check_images(assembly.canvas, images, least, most):
        yield normalise(fitted, assembly.canvas) if assembly.reading.head == "raw" else fitted


def run_source(assembly: Assembly, images: ImageSource) -> SourceOutputs:
    inputs = list(check_inputs(assembly, images, max(SIZES), max(SIZES)))
    runs = [_run_alone(assembly, single) for single in inputs]
    if len({tuple(array.shape for array in run) for run in runs}) > 1:
        raise BadInput(
            "The shapes of the model's outputs change from image to image, and wtk needs fixed ones. "
            "Return the outputs from before the model's own filtering or NMS."
        )
    arrays = [np.concatenate(column) for column in zip(*runs, strict=True)]
    final = len(assembly.output_names)
    return SourceOutputs(assembly, np.stack(inputs), arrays[:final], arrays[final:])


def _run_alone(assembly: Assembly, single: np.ndarray) -> list[np.ndarray]:
    with torch.no_grad(), torch.jit.optimized_execution(False):
        dense = assembly.pipeline.dense(torch.from_numpy(single[None]))
        if any(tensor.shape[:1] != (1,) for tensor in dense):
            raise BadInput(
                f"For one image the model gives shapes {[list(tensor.shape) for tensor in dense]}. "
                "Make the batch the first axis of every output, with no bare squeeze()."
            )
        if any(tensor.isnan().any() for tensor in dense):
            raise CheckFailed("The model gives NaN in PyTorch itself. Check its weights, --mean and --std.")
        return [tensor.numpy() for tensor in (*assembly.pipeline.finish(dense), *dense)]


def check_source(alone: SourceOutputs) -> None:
    """Blame the model itself where it is at fault, before any exporter gets to it."""
    pipeline = alone.assembly.pipeline

    def run(batch: np.ndarray) -> list[np.ndarray]:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            dense = pipeline.dense(torch.from_numpy(batch))
            return [tensor.numpy() for tensor in (*pipeline.finish(dense), *dense)]

    if (fault := find_fault(run, alone, [(1, 0)])) and not _differs_by_rounding(run, alone):
        if pipeline.contains(torch.jit.ScriptModule):
            cause = (
                "It was traced in training mode, with a frozen batch size or with a loop unrolled. Export "
            )
            cause += "from the Python code (file.py:factory), or call .eval() and trace it again."
        else:
            cause = "Its batch size is frozen, or it mixes the images of a batch. Write x.shape[0] or -1 for "
            cause += "the batch size, and reduce over no batch axis."
        raise CheckFailed(f"In PyTorch itself, the model {fault}. {cause}")


def check_room(alone: SourceOutputs) -> None:
    """NMS inside the graph sees only the best candidates, and its outputs cannot show what it lost."""
    decoder = alone.assembly.pipeline.decoder
    if not (decoder and decoder.nms and decoder.rows < decoder.count):
        return
    if int((alone.scores >= CONFIDENT).sum(1).max()) >= decoder.rows:
        raise CheckFailed(
            f"With --nms, the graph takes an image's best {decoder.rows:,} candidates, and a check image has "
            f"at least that many with a score of {CONFIDENT} or more, so objects would be lost. Drop --nms: "
            f"toolkit.load and wtk triton then run NMS on up to {MOST_CANDIDATES:,}."
        )


def check_original(alone: SourceOutputs, source: Source) -> None:
    """Where wtk redoes a family's post-processing, hold it to the family's own."""
    assert source.original
    total = Agreement()
    for image, ours in zip(alone.inputs, alone.results(alone.outputs), strict=True):
        pixels = torch.from_numpy(image)
        if padding := alone.assembly.pipeline.padding:
            width, height, *_ = image_limits(padding(pixels[None])).int().flatten().tolist()
            pixels = pixels[:height, :width]
        with torch.no_grad():
            result = source.original(pixels.permute(2, 0, 1) / 255, alone.assembly.canvas.size)
        theirs = Detections(*(result[name].numpy() for name in ("boxes", "scores", "labels")))
        assert isinstance(ours, Detections)
        # The best boxes, so that a model with no confident ones is checked too.
        if len(theirs):
            total += match_boxes(theirs, ours, float(theirs.scores[:10][-1]), 0.95, 0.01)
    if total.matched is not None and total.matched < 0.9:
        raise CheckFailed(
            f"wtk's batched form of this detector disagrees with the model's own forward ({total}). "
            "If the model overrides torchvision's post-processing, wrap it to return boxes and scores."
        )


def find_fault(run: Run, alone: SourceOutputs, trials: Sequence[Sequence[int]] = TRIALS) -> str | None:
    """The first thing that goes wrong, as the end of a sentence."""
    for trial in trials:
        picks, size = list(trial), len(trial)
        try:
            outputs = run(alone.inputs[picks])
        except Exception as error:
            return f"fails at batch {size} ({summarise(error)})"
        expected = [array[picks] for array in (*alone.outputs, *alone.dense)]
        for got, want in zip(outputs, expected, strict=False):
            if got.shape != want.shape:
                return f"gives shape {list(got.shape)} at batch {size}, where {list(want.shape)} is due"
        pairs = zip(alone.results(expected), alone.results(outputs), strict=True)
        count = len(alone.outputs)
        for slot, (want_result, got_result) in enumerate(pairs):
            dense = zip(expected[count:], outputs[count:], strict=False)
            if not _same(want_result, got_result, [_close(want[slot], got[slot]) for want, got in dense]):
                return (
                    f"gives image {slot + 1} of a batch of {size} another result than PyTorch gives it alone"
                )
    return None


def is_batch_safe(run: Run, alone: SourceOutputs) -> bool:
    """Whether `run` agrees with itself at batch 1, whatever PyTorch gives."""
    try:
        own = [
            np.concatenate(column)
            for column in zip(*(run(image[None]) for image in alone.inputs), strict=True)
        ]
    except Exception:
        return False
    count = len(alone.outputs)
    if [array.shape for array in own] != [
        array.shape for array in (*alone.outputs, *alone.dense)[: len(own)]
    ]:
        return False
    itself = replace(alone, outputs=own[:count], dense=own[count:])
    return find_fault(run, itself) is None or _differs_by_rounding(run, alone)


def _differs_by_rounding(run: Run, alone: SourceOutputs) -> bool:
    """Kernels round differently at each batch size. At one size, an image's neighbours must not matter."""
    try:
        first, second = (
            [np.array(each) for each in run(alone.inputs[picks])] for picks in ([0, 1, 2], [0, 3, 4])
        )
    except Exception:
        return False
    expected = (*alone.outputs, *alone.dense)
    if any(got.shape != (3, *want.shape[1:]) for got, want in zip(first, expected, strict=False)):
        return False
    return all(_close(one[0], other[0]) for one, other in zip(first, second, strict=True)) and amplifies(
        alone
    )


def amplifies(alone: SourceOutputs) -> bool:
    """Whether a change in the last bits of the input moves the outputs beyond the tolerance."""
    pipeline, images = alone.assembly.pipeline, torch.from_numpy(alone.inputs[:2])
    pixels, *mask = pipeline.feed(images)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        exact, nudged = (flatten(pipeline.network(pixels * factor, *mask)) for factor in (1, 1 + 2**-20))
    return not all(_close(exact[name].numpy(), nudged[name].numpy()) for name in pipeline.reads or exact)


def _close(want: np.ndarray, got: np.ndarray) -> bool:
    # Rounding errors scale with a tensor's typical value, but scores beside pixel coordinates need a cap.
    scale = min(float(np.abs(want.astype(np.float32)).mean()), 1.0) if want.size else 0.0
    return bool(np.allclose(got, want, rtol=2e-3, atol=5e-3 * scale + 1e-6))


def _same(want: Result, got: Result, dense_close: list[bool]) -> bool:
    if not isinstance(want, Detections):
        assert not isinstance(got, Detections)
        return all(_close(want[name], got[name]) for name in want)
    assert isinstance(got, Detections)
    if dense_close and all(dense_close):
        # What remains is decoding, where equal scores may fall either way. The best score may not.
        return _close(want.scores[:1], got.scores[:1]) if len(want) and len(got) else len(want) == len(got)
    # A network that sorts its own outputs may order near-ties differently, so compare its best boxes.
    if not len(want):
        return not dense_close and not len(got)
    cutoff = float(want.scores[:10][-1])
    agreement = match_boxes(want, got, cutoff, min_iou=0.98, score_tolerance=0.01 * float(want.scores[0]))
    return agreement.paired >= 0.8 * agreement.total if not dense_close else agreement.matched == 1
