"""What one mAP hides, as report.json holds it. AP, precision and recall are from 0 to 100."""

from toolkit.system.record import Record


class Part(Record):
    """The objects of one class, or of one size."""

    ap: float
    objects: int


class Point(Record):
    """All classes together at one threshold, at an IoU of 0.5."""

    threshold: float
    precision: float
    recall: float
    f1: float


class Thresholds(Record):
    best_f1: Point
    precision_90: Point | None  # the lowest that reaches it, if any does
    precision_95: Point | None
    curve: tuple[Point, ...]


class Scores(Record):
    map: float | None = None
    classes: dict[str, Part] = {}  # those that have objects
    object_sizes: dict[str, Part] = {}  # COCO's small, medium and large
    thresholds: Thresholds | None = None
    # The mAP on each resampling of the images. Those are drawn alike for all, so that differences are paired.
    resampled_maps: tuple[float, ...] = ()
