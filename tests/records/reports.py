"""Real reports from an H100 and an H200, and made-up rows."""

import json
from pathlib import Path

from toolkit.accuracy.matching import floors
from toolkit.analysis.assessment import open_report
from toolkit.records.schema import Accuracy, Row, Settings
from toolkit.records.statistics import batch_times, rotation

DETR = Path(__file__).parent / "detr-h100.json"
ADAPTIVE = (
    Path(__file__).parent / "detr-adaptive-h100.json"
)  # every row at every size, with few calls for the losers
DETR_DEFAULT = Path(__file__).parent / "detr-h200.json"  # with no flags but the images and annotations
YOLOX_DEFAULT = Path(__file__).parent / "yolox-h200.json"
CANDIDATES = Path(__file__).parent / "candidates-h200.json"  # DETR at 480 and 640, and YOLOX-nano
YOLO = Path(__file__).parent / "yolov5s-h100.json"
AGAIN = Path(__file__).parent / "yolov5s-h100-again.json"  # its TensorRT FP16 rows, straight afterwards
SLOWED = Path(__file__).parent / "yolov5s-h100-slowed.json"  # the same, with every call spinning 20% longer
INTERRUPTED = Path(__file__).parent / "interrupted-h100.json"  # YOLOv5s, stopped before its last row
SETTINGS = Settings(
    batches=[1], device="cuda", threshold=0.5, protocol="thorough", floors=floors(0), max_map_drop=0.5
)


def row(name, ms, matched=1.0, first=(1, 1, 1), map_drop=None, count=20, **others):
    """`ms` is the time at batch 1, or a list of those at batch 1, 2 and so on."""
    backend, precision, mode = name.split()
    series = [
        [each * (1 + step % 7 / 50) for step in range(count)]
        for each in (ms if isinstance(ms, list) else [ms])
    ]
    return Row(
        backend=backend,
        precision=precision,
        mode=mode,
        device="cuda",
        status="ok",
        accuracy=Accuracy(matched=matched, map_drop=map_drop),
        batches=[batch_times(size, first, samples, []) for size, samples in enumerate(series, 1)],
        rotation=rotation(
            range(1, len(series) + 1), [each for turn in zip(*series, strict=True) for each in turn]
        ),
        **others,
    )


def edited(folder, change, name="edited.json", source=DETR):
    """A copy of a report. `change` gets its JSON, and its rows by name."""
    content = json.loads(source.read_text())
    change(content, {f"{row['backend']} {row['precision']} {row['mode']}": row for row in content["rows"]})
    (folder / name).write_text(json.dumps(content))
    return folder / name


def detr():
    return open_report(DETR)


def flat(text):
    return " ".join(text.split())
