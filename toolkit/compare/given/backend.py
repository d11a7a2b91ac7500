"""An engine that wtk did not build, run by Polygraphy with a context for each profile."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from toolkit.compare.baselines import expose_cudart
from toolkit.compare.given.loading import deserialize, library_for, read_plan
from toolkit.compare.given.ports import GivenEngine, runs_for
from toolkit.compare.given.translation import Translation, source_for
from toolkit.package.batches import format_batches
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.interface import PLAIN, Backend, Batch, Order, Outputs
from toolkit.runtime.backends.torch import start_cuda
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.choice import Choice
from toolkit.runtime.loading import Mark, start_device
from toolkit.runtime.nms import Final

NOT_ITS_OWN = "wtk's feeding and decoding"  # no phase of a cold start, so the stopwatch leaves it out


def open_given(
    given: GivenEngine, manifest: Manifest, choice: Choice, batches: Sequence[int], mark: Mark
) -> Backends:
    source = source_for(manifest)
    mark(NOT_ITS_OWN)
    _, plan = read_plan(given.path)
    mark("load")
    library = library_for(plan)
    polygraphy = library.polygraphy()
    start_device(choice, mark, expose_cudart)
    runtime, engine = deserialize(given.path, plan, library)

    @functools.cache
    def runner_of(profile: int) -> Any:
        runner = polygraphy.TrtRunner(engine, optimization_profile=profile, allocation_strategy="profile")
        runner.activate()
        runner.runtime = runtime  # which must outlive it
        return runner

    def open_one(variant: Variant) -> Backend:
        assert variant.canvas
        profiles = given.batches(variant.canvas.size)
        runners = {
            each: runner_of(each)
            for count in range(1, batches[-1] + 1)
            for each, _ in runs_for(count, profiles)
        }
        mark("load")
        start_cuda()
        translation = Translation(given, manifest, variant, source, "cuda")
        for size in {size for count in batches for _, size in runs_for(count, profiles)}:
            translation.warm(size)
        mark(NOT_ITS_OWN)
        backend = GivenBackend(runners, profiles, translation)
        if others := [count for count in batches if not any(count in each for each in profiles.values())]:
            taken = format_batches(size for each in profiles.values() for size in each)
            backend.notes.append(
                f"The engine takes batch {taken}, so calls at {format_batches(others)} are split or padded."
            )
        if translation.has_own_nms:
            backend.notes.append(
                "The engine has NMS inside, whose own threshold and limit on boxes lower its mAP."
            )
        return backend

    return Backends(manifest, open_one, mark)


class GivenBackend(Backend):
    def __init__(self, runners: dict[int, Any], profiles: dict[int, range], translation: Translation) -> None:
        super().__init__()
        self._runners, self._profiles, self._translation = runners, profiles, translation
        self._images = torch.empty(0)  # the last batch, on the GPU

    @torch.no_grad()
    def run(self, batch: Batch, order: Order = PLAIN) -> Outputs | Final:
        self._images, runs = _upload(batch), []
        for profile, images, count in self._parts(self._images):
            feed = self._translation.feed(images)
            decoded = self._translation.decode(self._infer(profile, feed), feed)
            runs.append([each[:count].cpu().numpy() for each in decoded])
        return self._translation.results(runs, order.thresholds)

    def _parts(self, images: torch.Tensor) -> list[tuple[int, torch.Tensor, int]]:
        """Each run's profile, its padded images, and how many of those are real."""
        parts = []
        for profile, size in runs_for(len(images), self._profiles):
            own, images = images[:size], images[size:]
            padding = own[:1].expand(size - len(own), *own.shape[1:])
            parts.append((profile, torch.cat([own, padding]) if len(padding) else own, len(own)))
        return parts

    def _infer(self, profile: int, feed: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        torch.cuda.current_stream().synchronize()  # the runner has a stream of its own
        return dict(self._runners[profile].infer(feed, check_inputs=False, copy_outputs_to_host=False))

    @torch.no_grad()
    def device_ms(self, size: int) -> float | None:
        """The engine alone, enqueued without a CUDA graph."""
        total_ms = 0.0
        for profile, images, _ in self._parts(self._images[[0] * size]):
            self._infer(profile, feed := self._translation.feed(images))
            runner = self._runners[profile]
            stream = torch.cuda.ExternalStream(runner.stream.ptr)
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
            runner.context.execute_async_v3(runner.stream.ptr)
            (end := stream.record_event(torch.cuda.Event(enable_timing=True))).synchronize()
            total_ms += start.elapsed_time(end)
            del feed
        return round(total_ms, 4)

    @torch.no_grad()
    def gives_non_finite(self, image: np.ndarray) -> bool:
        ((profile, images, _),) = self._parts(_upload([image]))
        outputs = self._infer(profile, self._translation.feed(images))
        return not all(bool(each.isfinite().all()) for each in outputs.values())

    def close(self) -> None:
        for runner in self._runners.values():
            if runner.is_active:
                runner.deactivate()


def _upload(batch: Batch) -> torch.Tensor:
    return torch.from_numpy(np.require(np.asarray(batch), requirements=["C", "W"])).cuda()
