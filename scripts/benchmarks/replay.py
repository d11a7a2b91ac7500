"""A detector with its backends laid open, and its graphs replayed with nothing around them."""

import time
from contextlib import ExitStack
from pathlib import Path

from toolkit.package.folder import open_package
from toolkit.runtime.choice import choose
from toolkit.runtime.gpu.jpeg import JpegDecoder
from toolkit.runtime.loading import open_backend, warm_detector
from toolkit.system.progress import silent

MOST_STREAMS = 4


def load_open(folder, decodes=False):
    """What `toolkit.load` gives with TensorRT FP16, and the backends of its first lane."""
    package = open_package(Path(folder))
    choice = choose(package, "trt", "fp16", "cuda", None)
    decoder, backends = JpegDecoder() if decodes else None, open_backend(package, choice)
    return warm_detector(backends, package, choice, decoder=decoder), backends


def rates(backends, batch, order, seconds=0.3):
    """Images a second on one stream, on two and so on, with the batch on the GPU already."""
    with ExitStack() as opened:
        runners = [backends.at(0)]
        for _ in range(MOST_STREAMS - 1):
            opened.callback((twin := backends.twin(runners[0].stream.gpu)).close)
            twin.prepare([len(batch)], silent)
            runners.append(twin.at(0))
        for runner in runners:
            runner.run(batch, order)
        turns, found = round(1000 * seconds / runners[0].device_ms(len(batch))), []
        with runners[0].stream:
            for count in range(1, MOST_STREAMS + 1):
                started = time.perf_counter()
                for runner in runners[:count] * turns:
                    runner.launches[len(batch)]()
                for runner in runners[:count]:
                    runner.stream.wait()
                found.append(count * turns * len(batch) / (time.perf_counter() - started))
    return found
