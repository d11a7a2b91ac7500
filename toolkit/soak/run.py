"""`wtk soak`: a worker makes the calls, and this process watches it and keeps the samples."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from toolkit.images.finding import find_images
from toolkit.measure import inputs
from toolkit.measure.environment import describe_machine, describe_model
from toolkit.measure.study import StudyPlan, run_study
from toolkit.records.formatting import clock, number
from toolkit.records.reader import save
from toolkit.soak.schema import Idle, Sample, Soak
from toolkit.soak.sensors import Sensors
from toolkit.soak.timeline import BoundedSamples
from toolkit.soak.worker import Ready, SoakJob, soak_row
from toolkit.system.progress import Progress
from toolkit.system.scratch import scratch_folder
from toolkit.system.subprocesses import follow_worker

log = logging.getLogger(__name__)

_SAVE_EVERY_S = 60
_BARS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"


@dataclass(frozen=True)
class SoakOrder:
    duration_s: float
    gaps_s: tuple[float, ...]
    max_drop: float


def soak(plan: StudyPlan, load: SoakOrder, progress: Progress) -> Soak:
    """Ctrl-C or a failing worker ends it with what was measured. Against a kill, it is saved each minute."""
    package = plan.package
    study = Soak(
        environment=describe_machine(),
        model=describe_model(package),
        row=plan.job.row,
        command=plan.command,
        batches=plan.job.batches,
        duration_s=load.duration_s,
        max_drop=load.max_drop,
        summary="The soak was still running when this was saved. wtk report judges it.",
    )
    gpu = study.environment.gpu if plan.job.row.device == "cuda" else None
    watch = _Watch(study, Sensors(gpu.uuid if gpu else None), plan.path, progress)
    with scratch_folder() as scratch:
        pool = scratch / "pool.npz"
        images, errors = inputs.readable(find_images(plan.images)[: plan.job.batches[-1] + 16], progress)
        for error in errors:
            log.warning("%s", error)
        inputs.write_pool(pool, package.manifest, list(images), plan.job.batches[-1])
        job = SoakJob(
            **vars(plan.job),
            pool=pool,
            duration_s=load.duration_s,
            gaps_s=load.gaps_s,
            gpu_uuid=gpu.uuid if gpu else None,
        )
        return run_study(
            lambda: follow_worker(soak_row, job, watch.receive, progress, plan.patience_s), watch.result
        )


class _Watch:
    def __init__(self, study: Soak, sensors: Sensors, path: Path, progress: Progress) -> None:
        self._study, self._sensors, self._path, self._progress = study, sensors, path, progress
        self._timeline, self._saved_at = BoundedSamples(), time.monotonic()

    def receive(self, item: Ready | Idle | Sample) -> None:
        study = self._study
        if isinstance(item, Ready):
            self._sensors.follow(item.pid)
            self._study = study.model_copy(update={"notes": item.notes})
        elif isinstance(item, Idle):
            self._study = study.model_copy(update={"idle": (*study.idle, item)})
        else:
            sample = Sample.model_validate(dict(item) | self._sensors.read())
            self._timeline.add(sample)
            self._progress(_status(sample, self._timeline.samples), sample.at_s / study.duration_s)
            if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
                save(self._path, self._whole())
                self._saved_at = time.monotonic()

    def _whole(self) -> Soak:
        return self._study.model_copy(update={"samples": tuple(self._timeline.samples)})

    def result(self) -> Soak | None:
        return self._whole() if self._timeline.samples or self._study.idle else None


def _status(now: Sample, samples: Sequence[Sample]) -> str:
    """The whole run as a row of bars, then the latest readings."""
    step = -(-len(samples) // 16)
    rates = [samples[place].images_per_s for place in range(0, len(samples), step)]
    bars = "".join(_BARS[round(7 * rate / max(rates))] for rate in rates)
    change = now.images_per_s / median(sample.images_per_s for sample in samples[:10]) - 1
    parts = [clock(now.at_s + now.seconds), bars, f"{number(now.images_per_s)} images/s ({change:+.0%})"]
    readings = {" MHz": now.clock_mhz, " \u00b0C": now.temperature_c, " W": now.power_w}
    parts += [f"{value:,.0f}{unit}" for unit, value in readings.items() if value is not None]
    return " ".join(
        [*parts, *(f"[{reason}]" for reason in now.throttled), *["[shared]"] * bool(now.other_processes)]
    )
