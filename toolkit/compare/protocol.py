"""How much a comparison measures, and what may overlap. Nothing ever overlaps a timed configuration."""

import math
from dataclasses import dataclass, replace

from toolkit.measure.sampling import QUICK as FEW_CALLS
from toolkit.measure.sampling import Effort
from toolkit.package.literals import ProtocolName


@dataclass(frozen=True)
class Length:
    """A trial under load lasts long enough for `requests`, within these limits."""

    least_s: float
    requests: int
    most_s: float


@dataclass(frozen=True)
class Protocol:
    name: ProtocolName
    warm: Effort  # for each batch size
    each_size: Effort  # for each batch size at each of several input sizes; the verdict rests on their mix
    to_p99: Effort  # in place of both, where there is a budget for the p99
    each_image_s: float
    stream_s: float  # `stream` gets as many images as calls would take so long for
    replay_calls: int
    replay_s: float
    trial: Length  # at a given rate
    search_trial: Length  # one of the many of --rate max
    side_by_side: bool  # whether the reference and the engines may be made at the same time
    cuts_short: bool  # whether a configuration that cannot win gets only a glance
    empty_caches: bool  # whether a start with empty caches comes before the restart
    recompiles: bool  # even where that has TensorRT-RTX compile its kernels again, for minutes

    def mixed(self, sizes: int) -> Effort:
        """For rounds of so many batch sizes: about as many calls as each of them gets."""
        return replace(
            self.warm, least=3, enough=30, most=min(self.warm.most, max(30, self.warm.most // sizes))
        )

    def for_p99(self) -> "Protocol":
        return replace(self, warm=self.to_p99, each_size=self.to_p99)

    def for_glance(self) -> "Protocol":
        """One start and a few calls: enough to show the stalls, and that it is slower."""
        few = Effort(least=3, enough=20, most=20, settle_s=0, limit_s=0.3)
        return replace(self, warm=few, each_size=few, each_image_s=0.5, stream_s=0, empty_caches=False)


_STEADY = Effort(least=5, enough=100, most=750, settle_s=0.25, limit_s=5, precision=0.02, plenty_s=1.5)
_LONG = Effort(least=10, enough=100, most=1000, settle_s=0.5, limit_s=10)
_LONGER = replace(_LONG, most=3000, settle_s=2)  # long enough to outlast a host's slow spells

DEFAULT = Protocol(
    name="default",
    warm=_STEADY,
    each_size=Effort(least=5, enough=100, most=100, settle_s=0, limit_s=0.15),
    to_p99=replace(_STEADY, most=1000, limit_s=10, plenty_s=math.inf),  # it needs 100 calls, steady or not
    each_image_s=3,
    stream_s=1,
    replay_calls=2000,
    replay_s=180,
    trial=Length(10, 1000, 60),
    search_trial=Length(4, 500, 20),
    side_by_side=True,
    cuts_short=True,
    empty_caches=True,
    recompiles=False,
)
THOROUGH = replace(
    DEFAULT,
    name="thorough",
    warm=_LONGER,
    each_size=_LONG,
    to_p99=_LONGER,
    side_by_side=False,
    cuts_short=False,
    recompiles=True,
)
QUICK = replace(
    DEFAULT,
    name="quick",
    warm=FEW_CALLS,
    each_size=replace(FEW_CALLS, limit_s=0.15),
    to_p99=FEW_CALLS,
    each_image_s=0.5,
    stream_s=0.3,
    replay_calls=500,
    replay_s=60,
    trial=Length(2, 100, 10),
    search_trial=Length(1, 100, 3),
    empty_caches=False,
)
