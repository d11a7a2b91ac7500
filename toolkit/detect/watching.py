"""Several videos or cameras through `Detector.watch`, into results and copies with the boxes drawn in."""

import time
from contextlib import ExitStack, nullcontext

from toolkit.detect.clip import entries
from toolkit.detect.drawn_video import USUAL_RATE, Draw, drawing_on
from toolkit.detect.output import ResultWriter
from toolkit.detect.pictures import Failures
from toolkit.detect.run import RunSummary
from toolkit.detect.shrinking import ShrinkWatch
from toolkit.detect.sources import WatchPlan
from toolkit.errors import WtkError
from toolkit.runtime.cameras.channel import OVER
from toolkit.runtime.cameras.watch import Watch
from toolkit.system.interrupts import until_interrupted


def detect_watched(
    watch: Watch, labels: tuple[str, ...], sources: WatchPlan, output: ResultWriter, shrunk: ShrinkWatch
) -> RunSummary:
    """A source that fails is logged, and costs the others nothing."""
    started, failures = time.monotonic(), Failures()
    copies: dict[str, tuple[Draw, ExitStack]] = {}

    def finish_copies() -> None:
        stats = watch.stats()
        for name in [name for name in copies if stats[name].state in OVER]:
            copies.pop(name)[1].close()

    with ExitStack() as stack, watch:
        try:
            with until_interrupted(watch) if sources.has_cameras else nullcontext(watch) as results:
                for frame, found in results:
                    shrunk.look_at_frame(frame)
                    output.add(entries(frame, found, name := str(frame.source), labels))
                    if sources.drawn and name not in copies:
                        finish_copies()
                        own = stack.enter_context(ExitStack())
                        drawing = drawing_on(sources.drawn[name], USUAL_RATE, labels, failures)
                        copies[name] = own.enter_context(drawing), own
                    if sources.drawn:
                        copies[name][0](frame, found)
        except WtkError as error:
            if not output.done.images or str(error) not in (each.error for each in watch.stats().values()):
                raise
    stats = watch.stats()
    failed = sum(each.state == "failed" for each in stats.values())
    lost = sum(each.dropped for name, each in stats.items() if not sources.is_camera(str(name)))
    return RunSummary(time.monotonic() - started, lost, failures.has_any or bool(failed))
