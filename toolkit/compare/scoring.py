"""An evaluation against the annotations, as a report's record."""

import numpy as np

from toolkit.accuracy.hits import Hits, precision_and_recall, resamplings, weighted_maps
from toolkit.accuracy.mean_ap import Evaluated
from toolkit.records.scores import Part, Point, Scores, Thresholds

_THRESHOLDS = np.arange(1, 100) / 100


def scores_of(evaluated: Evaluated | None, resamples: bool = False) -> Scores:
    if evaluated is None:
        return Scores()
    hits, maps = evaluated.hits, []
    if resamples and hits:
        maps = weighted_maps(hits, resamplings(len(hits[0].objects))).round(3).tolist()
    return Scores(
        map=evaluated.map,
        classes={name: Part(ap=ap, objects=count) for name, (ap, count) in evaluated.classes.items()},
        object_sizes={
            name: Part(ap=ap, objects=count) for name, (ap, count) in evaluated.object_sizes.items()
        },
        thresholds=_thresholds(hits) if evaluated.classes else None,
        resampled_maps=tuple(maps),
    )


def _thresholds(hits: list[Hits]) -> Thresholds | None:
    points = [
        Point(
            threshold=threshold,
            precision=round(100 * precision, 2),
            recall=round(100 * recall, 2),
            f1=round(200 * precision * recall / (precision + recall), 2),
        )
        for threshold, precision, recall in np.c_[
            _THRESHOLDS, *precision_and_recall(hits, _THRESHOLDS)
        ].tolist()
        if recall
    ]
    if not points:
        return None
    # Of thresholds that do equally well, the middle one is furthest from where the results change.
    best = [each for each in points if each.f1 == max(each.f1 for each in points)]
    return Thresholds(
        best_f1=best[len(best) // 2],
        precision_90=next((each for each in points if each.precision >= 90), None),
        precision_95=next((each for each in points if each.precision >= 95), None),
        curve=tuple(points),
    )
