import ipaddress
from datetime import date, datetime, timedelta, timezone

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol import origins
from protocol.errors import InvalidInput
from protocol.receipts.selector import AddressIndex, Selector

SALT = bytes(range(16))


def utc(*fields):
    return datetime(*fields, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    "spellings",
    [
        ("10.0.0.66", " 010.000.000.066 ", "10.0.0.66:443", "::ffff:10.0.0.66", "::FFFF:a00:42"),
        ("2001:db8::1", "2001:0DB8:0:0:0:0:0:0001", "[2001:db8::1]:80", "2001:db8::1%eth0"),
    ],
)
def test_every_spelling_of_an_address_finds_every_other(spellings):
    for asked in spellings:
        selector = Selector.of(SALT, [asked])
        assert all(selector.covers(stored) for stored in spellings)
        assert not selector.covers("10.0.0.6")
        assert selector.describe([asked]) == f"to or from {spellings[0]}"


@given(st.ip_addresses(), st.integers(0, 128), st.integers(0, 127))
def test_a_range_names_what_it_contains(address, prefix, bit):
    network = ipaddress.ip_network((address, prefix % (address.max_prefixlen + 1)), strict=False)
    other = type(address)(int(address) ^ 1 << bit % address.max_prefixlen)
    if not getattr(network.network_address, "ipv4_mapped", None):
        index = AddressIndex([Selector.of(SALT, [str(network)])])
        assert bool(index.naming(other.packed)) == (other in network)


def test_a_mapped_range_is_its_ipv4_one_and_covers_its_parts():
    selector = Selector.of(SALT, ["::ffff:10.1.0.0/112"])

    assert selector.networks == Selector.of(SALT, ["10.1.0.0/255.255.0.0"]).networks
    asked = ("10.1.2.3", "10.1.2.0/24", "10.0.0.0/8", "10.2.0.1")
    assert list(map(selector.covers, asked)) == [True, True, False, False]


def test_it_holds_no_address_and_differs_by_its_salt():
    one, other = (Selector.of(salt, ["198.51.100.66"]) for salt in (SALT, SALT[::-1]))

    stored = msgspec.json.encode(one) + msgspec.msgpack.encode(one)
    assert b"198.51" not in stored
    assert bytes([198, 51, 100, 66]) not in stored
    assert one.networks != other.networks


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2026-03-04T09:30", utc(2026, 3, 4, 9, 30)),
        ("2026-03-04 09:30:15.25z", utc(2026, 3, 4, 9, 30, 15, 250_000)),
        ("2026-03-04T09:30+0130", utc(2026, 3, 4, 8)),
        ("20260304T093000-01", utc(2026, 3, 4, 10, 30)),
        (datetime(2026, 3, 4, 9, tzinfo=timezone(timedelta(hours=2))), utc(2026, 3, 4, 7)),
    ],
)
def test_a_time_is_in_utc_unless_it_says_otherwise(written, meant):
    assert Selector.of(SALT, since=written).since == Selector.of(SALT, until=written).until == meant


def test_a_date_stands_for_its_whole_day():
    selector = Selector.of(SALT, since="2026-03-04", until=date(2026, 3, 4))

    assert selector.describe() == "from 2026-03-04 00:00 UTC until 2026-03-05 00:00 UTC"


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({}, "name an address or a period"),
        ({"addresses": ["10.0.0"]}, "no IP address"),
        ({"addresses": ["10.0.0.0/"]}, "no IP address"),
        ({"addresses": ["printer.local"]}, "no IP address"),
        ({"addresses": ["10.0.0.66/24"]}, "could mean 10.0.0.66 or all of 10.0.0.0/24"),
        ({"addresses": "10.0.0.66"}, "a list"),
        ({"addresses": ["10.0.0.1"] * 101}, "at most 100"),
        ({"since": "03/04/2026"}, "year first"),
        ({"since": "03-04-26"}, "year first"),
        ({"since": ""}, "year first"),
        ({"until": "2026-02-30"}, "ISO 8601"),
        ({"since": "2026-03-05", "until": "2026-03-04"}, "before it begins"),
        ({"since": "2026-03-05", "keep_out": True}, "needs --address"),
    ],
)
def test_what_could_be_misunderstood_is_refused(asked, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        Selector.of(SALT, **asked)


@pytest.mark.parametrize(
    "written",
    ["1709544600.5", "1709544600500", "2024-03-04T09:30:00.500000+00:00", "2024/03/04 09:30:00,5"],
)
def test_a_flows_time_is_read_in_each_form_that_has_one_meaning(written):
    assert origins.time_of(written, origins.Calendar.of("UTC")) == 1_709_544_600_500_000


@pytest.mark.parametrize("written", ["03/04/2024 09:30", "12.5", "-", "x+00:00"])
def test_any_other_time_stays_unknown(written):
    assert (
        origins.time_of(written),
        *map(origins.address, ["host", "300.0.0.1"]),
    ) == origins.NOWHERE
