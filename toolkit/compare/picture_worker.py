"""A row's own process under `--tile`. A timed call is one image file, from its bytes to its boxes."""

import functools
import math

from toolkit.compare.worker import CompareJob, Started, detect_all
from toolkit.measure import inputs, sampling
from toolkit.records import statistics
from toolkit.records.schema import Row
from toolkit.runtime import limits
from toolkit.system.progress import Progress


def measure_pictures(job: CompareJob, progress: Progress) -> Row:
    """As `measure_row`."""
    started, alive = Started(job, progress), functools.partial(progress, "timing whole pictures")
    detector, first = started.detector, [started.first_call()]
    while len(first) < sampling.FIRST_CALLS:
        alive()
        first.append(sampling.timed_ms(started.call, 1))
    samples = sampling.sample(started.call, [1], job.protocol.warm, alive)
    times, streamed = statistics.batch_times(1, first, samples, []), None
    started.memory.look()
    if job.row.mode == "tuned" and job.protocol.stream_s:
        progress("timing stream")
        files = [next(started.files) for _ in range(math.ceil(1000 * job.protocol.stream_s / times.p50_ms))]
        streamed = started.stream_rate(files)
    with limits.unwatched():
        found = detect_all(detector, job.images, [1], job.weakest, progress, **job.tile_options)
        inputs.write_results(job.results, found)
    return Row(
        **dict(job.row),
        status="ok",
        notes=detector.notes,
        cold=started.watch.cold(),
        gpu_memory=started.memory.peak(),
        batches=(times,),
        rotation=statistics.rotation([1], samples),
        stream_images_per_s=streamed,
        cpu_operators=started.runner.cpu_operators() if job.row.device == "cuda" else {},
    )
