import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.errors import BadInput
from toolkit.package.batches import format_batches, parse_batches


@pytest.mark.parametrize(
    ("text", "sizes"),
    [("8", (8,)), ("1-3", (1, 2, 3)), ("4,1,2,2", (1, 2, 4)), (" 1 - 2, 16", (1, 2, 16))],
)
def test_sizes_ranges_and_mixes(text, sizes):
    assert parse_batches(text) == sizes


@pytest.mark.parametrize("text", ["", "0", "8-1", "1,,2", "two", "-1", "1.5", "1-999999999999", "9" * 5000])
def test_nonsense_is_refused_at_once(text):
    with pytest.raises(BadInput, match="--batch"):
        parse_batches(text)


@given(st.sets(st.integers(1, 40), min_size=1))
def test_formatting_round_trips(sizes):
    assert set(parse_batches(format_batches(sizes))) == sizes
