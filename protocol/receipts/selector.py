"""Which flows an erasure is about: those of some addresses, of a period, or both.

It holds salted commitments, against which a device tests the addresses that it has. So no order,
receipt or folder ever holds the address that is to be erased.
"""

import ipaddress
from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta, timezone
from typing import Annotated

from msgspec import Meta, Struct

from protocol import origins
from protocol.crypto.keys import sha256
from protocol.errors import InvalidInput

MOST_NETWORKS = 100
MOST_REFERENCE = 200  # characters
_MAPPED_BITS = 96

Moment = str | datetime | date
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_Instant = Annotated[datetime, Meta(tz=True)]


class Committed(Struct, frozen=True):
    """One address, or a range of them."""

    bits: Annotated[int, Meta(ge=32, le=128)]  # of its kind of address
    prefix: Annotated[int, Meta(ge=0, le=128)]
    digest: Annotated[str, Meta(max_length=64)]


class Selector(Struct, frozen=True, omit_defaults=True):
    salt: Annotated[bytes, Meta(min_length=16, max_length=16)]
    asked: _Instant
    networks: Annotated[list[Committed], Meta(max_length=MOST_NETWORKS)] = []
    since: _Instant | None = None
    until: _Instant | None = None  # the first moment that it does not cover
    keep_out: bool = False  # it also covers flows from after it was asked

    @classmethod
    def of(
        cls,
        salt: bytes,
        addresses: Sequence[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        *,
        keep_out: bool = False,
    ) -> "Selector":
        """A date without a time stands for that whole day."""
        if isinstance(addresses, str) or len(addresses) > MOST_NETWORKS:
            raise InvalidInput(f"give a list of at most {MOST_NETWORKS} addresses or ranges")
        start, end = _instant(since, is_end=False), _instant(until, is_end=True)
        if not (addresses or start or end):
            raise InvalidInput("name an address or a period to erase")
        if start and end and start >= end:
            raise InvalidInput(f"the period ends ({_shown(end)}) before it begins; swap its ends")
        if keep_out and (end or not addresses):
            raise InvalidInput("--keep-out needs --address, and a period without an end")
        networks = [
            _committed(salt, each.network_address.packed, each.prefixlen)
            for each in dict.fromkeys(map(network, addresses))
        ]
        now = datetime.now(timezone.utc).replace(microsecond=0)
        return cls(salt, now, networks, start, end, keep_out)

    @property
    def id(self) -> str:
        return self.salt.hex()

    def lacking(self, known: Collection[str]) -> str:
        """What it goes by, and a store knows of none of its flows."""
        needed = {"addresses": self.networks, "times": self.since or self.until}
        return " or ".join(kind for kind, needs in needed.items() if needs and kind not in known)

    def names(self, address: bytes, prefix: int = 128) -> bool:
        """Whether the address, or all of the range with that prefix, is among its own."""
        return any(
            each.digest == _digest(self.salt, address, each.prefix)
            for each in self.networks
            if each.bits == 8 * len(address) and each.prefix <= prefix
        )

    def covers(self, text: str) -> bool:
        named = network(text)
        return self.names(named.network_address.packed, named.prefixlen)

    def describe(self, addresses: Sequence[str] = ()) -> str:
        """Such as "of one address, from 2026-03-03 00:00 UTC on". `addresses` are its own."""
        whose = ", ".join(dict.fromkeys(map(_spelled, addresses))) or self._counted()
        start, end = (_shown(each) if each else "" for each in (self.since, self.until))
        when = f"from {start} until {end}" if start and end else f"from {start} on" * bool(start)
        when = when or f"from before {end}" * bool(end)
        return ", ".join(filter(None, [f"to or from {whose}" * bool(whose), when]))

    def _counted(self) -> str:
        single = sum(each.prefix == each.bits for each in self.networks)
        kinds = (
            (single, "address", "addresses"),
            (len(self.networks) - single, "range of addresses", "ranges of addresses"),
        )
        return " and ".join(
            f"one {one}" if n == 1 else f"{n} {more}" for n, one, more in kinds if n
        )


class Found(Struct, frozen=True):
    """What a search of one store, or of several, came to."""

    flows: Annotated[int, Meta(ge=0, le=2**60)] = 0
    unsearched: Annotated[int, Meta(ge=0, le=2**60)] = 0  # they lack the address or time to tell

    def __add__(self, other: "Found") -> "Found":
        return Found(self.flows + other.flows, self.unsearched + other.unsearched)


def network(text: str) -> Network:
    written, slash, mask = str(text).strip().partition("/")
    try:
        address = ipaddress.ip_address(origins.address(written))
        if address.version == 4 and written.count(":") > 1 and mask.isdecimal():
            mask = str(int(mask) - _MAPPED_BITS)
        found = ipaddress.ip_network(f"{address}{slash}{mask}", strict=False)
    except ValueError:
        raise InvalidInput(
            f"{str(text)[:60]!r} is no IP address or range; write it like 192.0.2.7 or 10.0.0.0/8"
        ) from None
    if found.network_address != address:
        raise InvalidInput(f"{text.strip()} could mean {address} or all of {found}; write one")
    return found


def checked_reference(text: str) -> str:
    if len(text := text.strip()) > MOST_REFERENCE or not text.isprintable():
        raise InvalidInput(f"a reference is one line of at most {MOST_REFERENCE} characters")
    return text


def parse_day(given: Moment) -> date:
    return _parsed(given)[0].date()


def _parsed(given: Moment) -> tuple[datetime, bool]:
    """And whether it is a date alone."""
    text = given.isoformat() if isinstance(given, date) else str(given).strip()
    if not (found := origins.moment(text)) or not 1970 <= found.year < 9999:
        raise InvalidInput(
            f"{text[:40]!r} is no time in ISO 8601; write the year first, as in 2026-03-04 or "
            "2026-03-04T09:30+01:00"
        )
    return found, len(text) <= len("2026-03-04")


def _instant(given: Moment | None, *, is_end: bool) -> datetime | None:
    if given is None:
        return None
    found, is_date = _parsed(given)
    return found + timedelta(days=is_date and is_end)


def _committed(salt: bytes, address: bytes, prefix: int) -> Committed:
    return Committed(8 * len(address), prefix, _digest(salt, address, prefix))


def _digest(salt: bytes, address: bytes, prefix: int) -> str:
    spare = 8 * len(address) - prefix
    first = (int.from_bytes(address, "big") >> spare << spare).to_bytes(len(address), "big")
    return sha256(salt + bytes([prefix]) + first).hex()


def _spelled(text: str) -> str:
    found = network(text)
    return str(found.network_address if found.num_addresses == 1 else found)


def _shown(moment: datetime) -> str:
    clock = moment.astimezone(timezone.utc).replace(tzinfo=None).isoformat(" ")
    return f"{clock.removesuffix(':00')} UTC"
