"""Choosing optimization profiles."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from toolkit.package.literals import Mode
from toolkit.package.manifest import Profile, ProfileGoal

MAX_SINGLES = 8  # each profile costs build time, engine size and start-up time

# A call in a profile of several sizes costs 1 more than in one of its own, and this much more for each
# doubling between its size and the one that the kernels were chosen for. A rule of thumb, not a timing.
_PER_DOUBLING = 0.25
_UNSEEN = 1e-9  # the weight of a size that the traffic lacks, to break ties

Group = tuple[int, ...]


def plan_profiles(
    batches: Sequence[int], mode: Mode = "tuned", demand: ProfileGoal | None = None, most: int = MAX_SINGLES
) -> tuple[Profile, ...]:
    """Profiles that cover every size in `batches`, which is sorted. A size runs on the first that has it.

    `most` is the library's limit, for a demand that states none.
    """
    demand = demand or ProfileGoal()
    if mode == "plain":
        groups = [list(batches)]
    elif demand.traffic or demand.max_profiles or most < min(len(batches), MAX_SINGLES):
        return _suited(batches, demand, demand.max_profiles or most)
    elif len(batches) <= MAX_SINGLES:
        groups = [[size] for size in batches]
    else:
        # Up to each power of two, so that no size runs on kernels chosen for over twice itself.
        groups = [list(group) for _, group in groupby(batches, key=lambda size: (size - 1).bit_length())]
    return tuple(Profile(min=group[0], opt=group[-1], max=group[-1]) for group in groups)


def _suited(batches: Sequence[int], demand: ProfileGoal, most: int) -> tuple[Profile, ...]:
    """Start from one range, and spend each further profile on the division that saves the most."""
    weights = np.zeros(batches[-1] + 1)
    for size in batches:
        # Without traffic, each doubling is taken to be as busy as the next.
        weights[size] = demand.traffic.get(size, _UNSEEN) if demand.traffic else 1 / size
    groups: list[Group] = [tuple(batches)]
    while len(groups) < min(len(batches), most):
        costs = {group: _cost(group, weights) for group in groups}
        change, group, parts = min(
            (sum(_cost(part, weights) for part in parts) - costs[group], group, parts)
            for group in groups
            for parts in _divisions(group)
        )
        if demand.traffic and change > -_UNSEEN * 1e4:  # it would help no call
            break
        groups = [*(other for other in groups if other != group), *parts]
    # A busy size may lie inside a range, so its own profile has to come first.
    groups.sort(key=lambda group: (len(group) > 1, group))
    return tuple(Profile(min=group[0], opt=_middle(group, weights), max=group[-1]) for group in groups)


def _divisions(group: Group) -> Iterator[tuple[Group, Group]]:
    for cut in range(1, len(group)):
        yield group[:cut], group[cut:]
        if cut < len(group) - 1:
            yield group[cut : cut + 1], group[:cut] + group[cut + 1 :]


def _middle(group: Sequence[int] | np.ndarray, weights: np.ndarray) -> int:
    """The size of the median call."""
    so_far = np.cumsum(weights[np.asarray(group)])
    return int(group[int(np.searchsorted(so_far, so_far[-1] / 2))])


def _cost(group: Group, weights: np.ndarray) -> float:
    sizes = np.array(group)
    doublings = np.abs(np.log2(sizes / _middle(sizes, weights)))
    return float(weights[sizes] @ (1 + _PER_DOUBLING * doublings)) if len(group) > 1 else 0


def describe_plan(profiles: Sequence[Profile]) -> str:
    spans = ", ".join(_span(p) + (f" (optimized for {p.opt})" if p.opt != p.max else "") for p in profiles)
    count = f"{len(profiles)} profiles"
    if len(profiles) == 1:
        return f"1 profile: {spans}"
    if all(p.min == p.max for p in profiles):
        return f"{count}, one for each size: {spans}"
    if all(p.opt == p.max for p in profiles):
        return f"{count}, each optimized for its largest size: {spans}"
    return f"{count}: {spans}"


def explain_plan(profiles: Sequence[Profile], traffic: Mapping[int, int]) -> list[str]:
    """Why each profile is there, a line each."""
    left, total, lines = dict(traffic), sum(traffic.values()), []
    for profile in profiles if total else ():
        served = [left.pop(size) for size in list(left) if profile.min <= size <= profile.max]
        share = f"{sum(served) / total:.1%} of the calls"
        if profile.min == profile.max:
            lines.append(
                f"{_span(profile)}: {share}, on kernels for exactly that size, which are the fastest"
            )
        else:
            lines.append(f"{_span(profile)}: {share}, on kernels for the median of them, {profile.opt}")
    return lines


def _span(profile: Profile) -> str:
    return str(profile.max) if profile.min == profile.max else f"{profile.min}-{profile.max}"
