"""`wtk pipeline`: choose the files, and collect what the worker times."""

from collections import deque
from statistics import median

from toolkit.errors import BadInput
from toolkit.images.finding import find_images
from toolkit.measure.environment import describe_machine, describe_model
from toolkit.measure.inputs import readable
from toolkit.measure.study import StudyPlan, run_study
from toolkit.pipeline.schema import Sweep
from toolkit.pipeline.worker import SweepJob, sweep_row
from toolkit.system.progress import Progress
from toolkit.system.subprocesses import follow_worker

MOST_IMAGES = 500
MOST_CELLS = 256


def sweep(plan: StudyPlan, workers: tuple[int, ...], quick: bool, progress: Progress) -> Sweep:
    if not plan.package.manifest.sizes:
        raise BadInput(f"{plan.package.folder} takes no images, so it has none to decode. Use wtk compare.")
    if (cells := len(workers) * len(plan.job.batches)) > MOST_CELLS:
        raise BadInput(
            f"--workers and --batch make {cells:,} settings, and the limit is {MOST_CELLS}. "
            "List fewer, as in 1,2,4,8."
        )
    found = find_images(plan.images)
    pixels, unreadable = readable(found[:: -(-len(found) // MOST_IMAGES)], progress)
    study = Sweep(
        environment=describe_machine(),
        model=describe_model(plan.package),
        row=plan.job.row,
        command=plan.command,
        workers=workers,
        batches=plan.job.batches,
        images=len(pixels),
        megapixels=median(pixels.values()) / 1e6,
        unreadable=unreadable,
    )
    job = SweepJob(**vars(plan.job), sweep=study, images=tuple(pixels), quick=quick)
    latest: deque[Sweep | None] = deque([None], maxlen=1)
    return run_study(
        lambda: follow_worker(sweep_row, job, latest.append, progress, plan.patience_s), lambda: latest[0]
    )
