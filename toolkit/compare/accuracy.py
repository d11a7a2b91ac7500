"""A row's accuracy, from the results that its worker left on disk."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from toolkit.accuracy.matching import Agreement, Pairing, Result, match_results, pair_boxes
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.measure.inputs import read_results
from toolkit.package.manifest import Manifest
from toolkit.records.schema import Accuracy
from toolkit.runtime.detections import Detections


class AccuracyCheck:
    def __init__(
        self, manifest: Manifest, reference: Path | None, truth: GroundTruth | None, threshold: float
    ) -> None:
        self._manifest, self._reference, self._truth, self._threshold = manifest, reference, truth, threshold
        self.reference_map = self.map(reference)

    def map(self, results: Path | None) -> float | None:
        return self._truth.mean_ap(read_results(results, self._manifest)) if self._truth and results else None

    def _expected(self, reference: Path) -> Iterator[Result]:
        """Over and over, as a row goes through the images until it has run every batch size."""
        while True:
            yield from read_results(reference, self._manifest)

    def accuracy(self, results: Path, seen: Callable[[int, Pairing], None] | None = None) -> Accuracy:
        """`seen` is given each result's place and its boxes beside the reference's."""
        agreement, score = Agreement(), self.map(results)
        expectations = self._expected(self._reference) if self._reference else ()
        pairs = zip(read_results(results, self._manifest), expectations, strict=False)
        for index, (found, expected) in enumerate(pairs):
            if isinstance(found, Detections) and isinstance(expected, Detections):
                pairing = pair_boxes(expected, found, self._threshold)
                agreement += pairing.agreement
                if seen:
                    seen(index, pairing)
            else:
                agreement += match_results([expected], [found], self._threshold)
        drop = None if score is None or self.reference_map is None else round(self.reference_map - score, 4)
        return Accuracy(matched=agreement.matched, **asdict(agreement), map=score, map_drop=drop)
