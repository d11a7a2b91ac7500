"""A row's accuracy, from the results that its worker left on disk."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from toolkit.accuracy.matching import Agreement, Pairing, Result, match_results, pair_boxes
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.compare.scoring import scores_of
from toolkit.measure.inputs import read_results
from toolkit.package.manifest import Manifest
from toolkit.records.schema import Accuracy
from toolkit.records.scores import Scores
from toolkit.runtime.detections import Detections

Places = tuple[int, ...] | None  # among the images, in order. None is all of them.


class AccuracyCheck:
    def __init__(
        self, manifest: Manifest, reference: Path | None, truth: GroundTruth | None, threshold: float
    ) -> None:
        self._manifest, self._reference, self._truth, self._threshold = manifest, reference, truth, threshold
        self.reference_scores = functools.cache(self._reference_scores)

    def scores(self, results: Path | None, places: Places = None, resamples: bool = False) -> Scores:
        if not (self._truth and results):
            return Scores()
        return scores_of(self._truth.evaluate(read_results(results, self._manifest), places), resamples)

    def _reference_scores(self, places: Places) -> Scores:
        if not (self._truth and self._reference):
            return Scores()
        expected = (result for _, result in self._expected(self._reference, places))
        return scores_of(self._truth.evaluate(expected, places))

    def _expected(self, reference: Path, places: Places) -> Iterator[tuple[int, Result]]:
        """Over and over, as a row goes through the images until it has run every batch size."""
        wanted = set(places or ())
        while True:
            for place, result in enumerate(read_results(reference, self._manifest)):
                if places is None or place in wanted:
                    yield place, result

    def accuracy(
        self, results: Path, places: Places, seen: Callable[[int, Pairing], None], resamples: bool
    ) -> Accuracy:
        """`seen` is given each image's place and its boxes beside the reference's."""
        agreement, scores = Agreement(), self.scores(results, places, resamples)
        score, before = scores.map, self.reference_scores(places).map
        expectations = self._expected(self._reference, places) if self._reference else ()
        for found, (place, expected) in zip(
            read_results(results, self._manifest), expectations, strict=False
        ):
            if isinstance(found, Detections) and isinstance(expected, Detections):
                pairing = pair_boxes(expected, found, self._threshold)
                agreement += pairing.agreement
                seen(place, pairing)
            else:
                agreement += match_results([expected], [found], self._threshold)
        drop = None if score is None or before is None else round(before - score, 4)
        matched = None if self._manifest.is_saturated else agreement.matched
        return Accuracy(matched=matched, **asdict(agreement), **dict(scores), map_drop=drop)
