"""Which annotated category each of a model's labels means."""

import logging
import re
from collections.abc import Sequence

from toolkit.accuracy.ground_truth import Annotations
from toolkit.errors import BadInput

log = logging.getLogger(__name__)

# COCO numbers its 80 categories from 1 to 90, and leaves these out.
_COCO_IDS = [index for index in range(1, 91) if index not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def _plain(name: str) -> str:
    word = re.sub(r"[\W_]", "", name.casefold()) or name
    return _SYNONYMS.get(word, word)


def map_classes(labels: Sequence[str], annotations: Annotations) -> dict[int, int]:
    """Label to category. Detections of any other label play no part in mAP."""
    used = {box.category for boxes in annotations.boxes.values() for box in boxes} or set(annotations.names)
    is_named = any(not re.fullmatch(r"(LABEL_|class_?)?\d+", label) for label in labels)
    if not (is_named and annotations.names):
        return _by_number(labels, is_named, sorted(annotations.names), used, annotations)
    # Used categories last, so that they win where a dataset's unused parent category has the same name.
    ordered = sorted(annotations.names, key=used.__contains__)
    loose = {_plain(annotations.names[c]): c for c in ordered if annotations.names[c] not in labels}
    exact = {annotations.names[category]: category for category in ordered}
    # Exact names first: "a" and "A", or "B+" and "B-", can be different classes.
    matches = (exact.get(label, loose.get(_plain(label))) for label in labels)
    mapping = {index: category for index, category in enumerate(matches) if category is not None}
    unknown = [annotations.names[category] for category in sorted(used - set(mapping.values()))]
    if len(unknown) == len(used):
        raise BadInput(
            f"The classes in {annotations.path} ({', '.join(unknown[:4])}) are none of the model's "
            f"({', '.join(labels[:4])}). Classes are matched by name, so rename one side."
        )
    if unknown:
        log.warning(
            "The model has no class named %s, which therefore scores 0 in mAP.", ", ".join(unknown[:8])
        )
    return mapping


def _by_number(
    labels: Sequence[str], is_named: bool, listed: list[int], used: set[int], annotations: Annotations
) -> dict[int, int]:
    count = len(labels)
    has_coco_ids = set(listed) <= set(_COCO_IDS) and (
        max(listed, default=0) > 80 or annotations.names.get(1) == "person"
    )
    # One label more than classes from 0 may be a background at either end, which would shift them all.
    has_spare_label = listed[:1] == [0] and count == len(listed) + 1
    if (
        count == 91
        and (not is_named or labels[1] == "person")
        and listed in ([], list(range(80)))
        and max(used, default=0) < 80
    ):
        mapping, how = (
            {label: category for category, label in enumerate(_COCO_IDS)},
            "in COCO's standard order",
        )
    elif count == 80 and has_coco_ids:
        mapping, how = dict(enumerate(_COCO_IDS)), "in COCO's standard order"
    elif listed and count == len(listed):
        mapping, how = dict(enumerate(listed)), "in order"
    elif not count or (max(used, default=0) < count and not has_spare_label):
        mapping, how = {category: category for category in (*listed, *used)}, "by equal numbers"
    else:
        raise BadInput(
            f"The model has {count} classes and {annotations.path} counts to {max([0, *listed, *used])}, "
            "with no names to match them by. Export the model with --names, "
            "and give YOLO labels a classes.txt."
        )
    side = "the annotations have" if is_named else "the model has"
    log.warning("Since %s no class names, classes are matched %s.", side, how)
    return mapping
