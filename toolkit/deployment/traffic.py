"""The batch sizes that a deployment meets, and the calls that stand for them in a replay."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from toolkit.package.batches import format_batches

_STRETCHES = 20  # of a log that is too long to replay whole


@dataclass(frozen=True)
class Traffic:
    name: str
    counts: Mapping[int, int]  # calls at each size, smallest size first
    order: Sequence[int] = ()  # a log's own; a table has none

    @classmethod
    def of_log(cls, name: str, sizes: Sequence[int]) -> "Traffic":
        return cls(name, dict(sorted(Counter(sizes).items())), sizes)

    @property
    def calls(self) -> int:
        return sum(self.counts.values())

    def replay(self, most: int) -> tuple[int, ...]:
        """Every call if there are at most `most`, else a fair sample. The same on every run."""
        if self.order and self.calls <= most:
            return tuple(self.order)
        if self.order:
            # Unbroken stretches, since the order decides how often the size switches.
            length = most // _STRETCHES
            starts = (step * (self.calls - length) // (_STRETCHES - 1) for step in range(_STRETCHES))
            return tuple(size for start in starts for size in self.order[start : start + length])
        scale, sizes = min(1, most / self.calls), list[int]()
        for size, so_far in zip(self.counts, accumulate(self.counts.values()), strict=True):
            sizes += [size] * (round(so_far * scale) - len(sizes))
        random.Random(0).shuffle(sizes)
        return tuple(sizes)


def describe_mix(counts: Mapping[int, int]) -> str:
    busiest, total = Counter(counts).most_common(4), sum(counts.values())
    shares = ", ".join(f"{count / total:.0%} at batch {size}" for size, count in busiest)
    rest = set(counts) - {size for size, _ in busiest}
    return shares + (f", and the rest at {format_batches(rest)}" if rest else "")
