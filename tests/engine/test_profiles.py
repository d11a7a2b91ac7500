from hypothesis import given
from hypothesis import strategies as st

from toolkit.engine.profiles import explain_plan, plan_profiles
from toolkit.package.manifest import Engine, ProfileGoal
from toolkit.runtime.engines import exact_sizes


def spans(batches, mode="tuned"):
    return [(profile.min, profile.max) for profile in plan_profiles(batches, mode)]


def test_small_ranges_get_a_profile_a_size_and_large_ones_buckets():
    assert spans(range(1, 9)) == [(size, size) for size in range(1, 9)]
    assert spans(range(1, 81)) == [(1, 1), (2, 2), (3, 4), (5, 8), (9, 16), (17, 32), (33, 64), (65, 80)]
    assert spans([2, 4, 8], "plain") == [(2, 8)]


@given(st.sets(st.integers(1, 1024), min_size=1))
def test_every_size_has_exactly_one_profile_tuned_for_under_twice_it(sizes):
    profiles = plan_profiles(sorted(sizes))
    assert len(profiles) <= 11
    for size in sizes:
        (profile,) = [profile for profile in profiles if profile.min <= size <= profile.max]
        assert size <= profile.opt < 2 * size


def test_busy_sizes_get_profiles_of_their_own_and_the_plan_says_why():
    traffic = dict.fromkeys(range(1, 33), 1) | {1: 490, 8: 300, 16: 150, 4: 32}
    profiles = plan_profiles(range(1, 33), demand=ProfileGoal(traffic=traffic, max_profiles=4))
    assert [(p.min, p.opt, p.max) for p in profiles] == [(1, 1, 1), (8, 8, 8), (16, 16, 16), (2, 4, 32)]
    assert [line.partition(" of")[0] for line in explain_plan(profiles, traffic)] == [
        "1: 49.0%",
        "8: 30.0%",
        "16: 15.0%",
        "2-32: 6.0%",
    ]


@given(st.dictionaries(st.integers(1, 64), st.integers(1, 10**6), min_size=1), st.integers(1, 8))
def test_any_traffic_is_covered_within_the_limit_and_every_profile_is_used(traffic, most):
    profiles = plan_profiles(sorted(traffic), demand=ProfileGoal(traffic=traffic, max_profiles=most))
    used = {next(p for p in profiles if p.min <= size <= p.max) for size in traffic}
    assert len(used) == len(profiles) == min(most, len(traffic))
    assert all(p.min <= p.opt <= p.max for p in profiles)


def test_no_profile_is_spent_on_sizes_that_the_traffic_lacks():
    profiles = plan_profiles(range(1, 33), demand=ProfileGoal(traffic={1: 9, 32: 1}))
    assert [(profile.min, profile.max) for profile in profiles] == [(1, 1), (32, 32), (2, 31)]


def test_a_long_range_has_few_exact_sizes_little_padding_and_keeps_busy_ones():
    def exact(batches, **demand):
        wanted = ProfileGoal(**demand)
        profiles = plan_profiles(batches, demand=wanted)
        return exact_sizes(Engine.model_construct(batches=batches, profiles=profiles, demand=wanted))

    assert exact(tuple(range(1, 33))) == tuple(range(1, 33))
    sizes = exact(tuple(range(1, 81)))
    assert sizes == (*range(1, 7), 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80)
    assert all(min(each for each in sizes if each >= size) < 4 / 3 * size for size in range(1, 81))
    assert 33 in exact(tuple(range(1, 81)), traffic={1: 900, 33: 50, 34: 50}, max_profiles=2)
