"""`wtk soak`: a worker makes the calls, and this process watches it and keeps the samples."""

import logging
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from toolkit.cli.common.study_kinds import save_study
from toolkit.images.finding import find_images
from toolkit.measure import inputs
from toolkit.measure.environment import describe_run
from toolkit.measure.study import Plan, run_study
from toolkit.records.formatting import clock, number
from toolkit.soak.schema import Idle, Sample, Soak
from toolkit.soak.sensors import Sensors
from toolkit.soak.timeline import Timeline
from toolkit.soak.worker import SoakJob
from toolkit.system.progress import Progress

log = logging.getLogger(__name__)

_SAVE_EVERY_S = 60
_BARS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"


@dataclass(frozen=True)
class Load:
    duration_s: float
    gaps_s: tuple[float, ...]
    max_drop: float


def soak(plan: Plan, load: Load, progress: Progress) -> Soak:
    """Ctrl-C or a failing worker ends it with what was measured. Against a kill, it is saved each minute."""
    package = plan.package
    study = Soak(
        **describe_run(package),
        row=plan.row,
        command=plan.command,
        batches=plan.batches,
        duration_s=load.duration_s,
        max_drop=load.max_drop,
        summary="The soak was still running when this was saved. wtk report judges it.",
    )
    gpu = study.environment.gpu if plan.row.device == "cuda" else None
    watch = _Watch(study, Sensors(gpu.uuid if gpu else None), plan.path, progress)
    with tempfile.TemporaryDirectory(prefix="wtk-") as scratch:
        pool = Path(scratch, "pool.npy")
        images, errors = inputs.readable(find_images(plan.images)[: plan.batches[-1] + 16], progress)
        for error in errors:
            log.warning("%s", error)
        inputs.write_pool(pool, package.manifest, list(images), plan.batches[-1])
        job = SoakJob(
            **plan.job, pool=pool, duration_s=load.duration_s, gaps_s=load.gaps_s, gpu_uuid=gpu and gpu.uuid
        )
        return run_study("toolkit.soak.worker:soak_row", job, plan, watch, progress)


class _Watch:
    def __init__(self, study: Soak, sensors: Sensors, path: Path, progress: Progress) -> None:
        self._study, self._sensors, self._path, self._progress = study, sensors, path, progress
        self._timeline, self._saved_at = Timeline(), time.monotonic()

    def receive(self, item: dict[str, Any]) -> None:
        study = self._study
        if "ready" in item:
            self._sensors.follow(item["ready"])
            self._study = study.model_copy(update={"notes": tuple(item["notes"])})
        elif "idle" in item:
            self._study = study.model_copy(update={"idle": (*study.idle, Idle(**item["idle"]))})
        elif "loaded" in item:
            self._sensors.restart()
        else:
            sample = Sample(**item["window"], **self._sensors.read())
            self._timeline.add(sample)
            self._progress(_status(sample, self._timeline.samples), sample.at_s / study.duration_s)
            if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
                save_study(self._path, self._whole())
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
