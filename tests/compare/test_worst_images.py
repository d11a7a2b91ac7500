import numpy as np
from PIL import Image

from toolkit import Detections
from toolkit.accuracy.matching import pair_boxes
from toolkit.compare.worst_images import WorstImages
from toolkit.records.schema import RowKey

TRT, ORT = (RowKey(backend=name, precision="fp16", mode="tuned", device="cuda") for name in ("trt", "ort"))


def shifted(by):
    def box(left):
        return Detections(np.float32([[left, 0, left + 400, 200]]), np.float32([0.9]), np.int32([1]))

    return pair_boxes(box(0), box(by))


def test_the_worst_row_of_the_worst_images_is_kept_at_the_pictures_scale(tmp_path):
    paths = [str(tmp_path / f"{name}.png") for name in "abc"]
    for path in paths:
        Image.new("RGB", (1120, 400)).save(path)
    worst = WorstImages(paths, ["ant", "bee"], 2)
    for row, shifts in ((TRT, (0, 20, 10)), (ORT, (2, 4, 0, 0, 0, 300))):
        for index, shift in enumerate(shifts):
            worst.offer(row, index % 3, shifted(shift))
    worst, second = worst.pictures()
    assert [(each.name, each.row) for each in (worst, second)] == [("c.png", ORT), ("b.png", TRT)]
    assert (worst.width, worst.found[0].corners, worst.found[0].label) == (560, (150, 0, 350, 100), "bee")
    assert (worst.reference[0].paired, second.reference[0].paired) == (False, True)
