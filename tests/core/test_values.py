import random

import pytest

from ipamgc.core.addresses import Span, SpanSet, format_address, parse_address
from ipamgc.core.times import format_duration, parse_allocation_time, parse_duration


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("10.0.0.1", "10.0.0.1"),
        ("FD00:0::1", "fd00::1"),
        ("::1", "::1"),
        ("::ffff:1.2.3.4", "1.2.3.4"),
    ],
)
def test_addresses_have_one_form(text, written):
    assert format_address(parse_address(text)) == written


@pytest.mark.parametrize("text", ["", "10.0.0", "10.0.0.256", "10.0.0.01", "1.2.3.4.5", "web", "7"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        parse_address(text)


@pytest.mark.parametrize("seed", range(20))
def test_gaps_are_exactly_what_is_not_taken(seed):
    chance = random.Random(seed)
    taken = [
        Span(*sorted((first := chance.randrange(60), first + chance.randrange(9))))
        for _ in range(6)
    ]
    left = [a for gap in SpanSet(taken).gaps(Span(10, 50)) for a in range(gap.first, gap.last + 1)]
    assert left == [a for a in range(10, 51) if not any(span.holds(a) for span in taken)]


@pytest.mark.parametrize(
    ("text", "seconds", "written"),
    [
        ("90s", 90, "1m30s"),
        ("1h30m", 5400, "1h30m"),
        ("1.5h", 5400, "1h30m"),
        ("250ms", 0.25, "250ms"),
        ("0", 0, "0s"),
    ],
)
def test_durations_are_gos(text, seconds, written):
    assert (parse_duration(text), format_duration(seconds)) == (seconds, written)


@pytest.mark.parametrize("text", ["", "15", "-1s", "1d", "1 m", "5s\n", "9999999999h"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "nanoseconds"),
    [
        ("1970-01-01 00:00:01.123456789 +0000 UTC", 1_123_456_789),
        ("1970-01-01 00:00:01.5 +0000 UTC", 1_500_000_000),
        ("1970-01-01 01:00:01 +0100 CET m=+0.1", 1_000_000_000),
        ("1970-13-01 00:00:01 +0000 UTC", None),
        ("", None),
    ],
)
def test_allocation_times_keep_their_nanoseconds(text, nanoseconds):
    assert parse_allocation_time(text) == nanoseconds
