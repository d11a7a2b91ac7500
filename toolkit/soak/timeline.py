"""A soak's samples in bounded memory: when there are too many, neighbours merge."""

from toolkit.soak.schema import Sample

MOST = 3600


class BoundedSamples:
    def __init__(self, most: int = MOST) -> None:
        self.samples: list[Sample] = []
        self._most = most
        self._span = self._filled = 1  # windows in a whole sample, and in the last one

    def add(self, sample: Sample) -> None:
        if self._filled < self._span:
            self.samples[-1] = _merge(self.samples[-1], sample)
            self._filled += 1
            return
        if len(self.samples) == self._most:
            self.samples = list(map(_merge, self.samples[::2], self.samples[1::2]))
            self._span *= 2
        self.samples.append(sample)
        self._filled = 1


def _merge(first: Sample, second: Sample) -> Sample:
    seconds = first.seconds + second.seconds
    merged = {
        "at_s": first.at_s,
        "seconds": round(seconds, 6),
        "images": first.images + second.images,
        "slowest_ms": max(first.slowest_ms, second.slowest_ms),
        "throttled": tuple(dict.fromkeys((*first.throttled, *second.throttled))),
    }
    for name in Sample.model_fields.keys() - merged.keys():
        one, other = getattr(first, name), getattr(second, name)
        if one is None or other is None:
            merged[name] = other if one is None else one
        else:
            merged[name] = round((one * first.seconds + other * second.seconds) / seconds, 4)
    return Sample.model_validate(merged)
