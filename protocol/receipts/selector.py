"""Which flows an erasure is about: those of some addresses, of a period, or both.

It holds keyed commitments, against which a device tests the addresses that it has, so no order,
receipt or folder ever holds the address that is to be erased. An order brings its key. A receipt
does not, since anyone could then try all IPv4 addresses: its key, the *opening*, is for the asker.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import date, datetime, timedelta, timezone
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from protocol import origins
from protocol.crypto.keys import framed
from protocol.errors import InvalidInput
from protocol.origins import LOCAL, Calendar, microseconds

MOST_NETWORKS = 100
MOST_REFERENCE = 200  # characters
_MAPPED_BITS = 96

Moment = str | datetime | date
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_Count = Annotated[int, Meta(ge=0, le=2**60)]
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
    key: Annotated[bytes, Meta(max_length=16)] = b""
    is_keyed: bool = False  # or else the salt is the key, as in the receipts of release 0.2.0

    @classmethod
    def of(
        cls,
        salt: bytes,
        addresses: Sequence[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        *,
        keep_out: bool = False,
        calendar: Calendar = LOCAL,
        key: bytes = b"",
    ) -> "Selector":
        """A date without a time stands for that whole day."""
        if isinstance(addresses, str) or len(addresses) > MOST_NETWORKS:
            raise InvalidInput(f"give a list of at most {MOST_NETWORKS} addresses or ranges")
        start, end = period(since, until, calendar)
        if not (addresses or start or end):
            raise InvalidInput("name an address or a period to erase")
        if start and end and start >= end:
            raise InvalidInput(f"the period ends ({_shown(end)}) before it begins; swap its ends")
        if keep_out and (end or not addresses):
            raise InvalidInput("--keep-out needs --address, and a period without an end")
        networks = [
            _committed(key or salt, each.network_address.packed, each.prefixlen)
            for each in dict.fromkeys(map(network, addresses))
        ]
        now = datetime.now(timezone.utc).replace(microsecond=0)
        key = key if networks else b""
        return cls(salt, now, networks, start, end, keep_out, key, bool(key))

    @property
    def id(self) -> str:
        return self.salt.hex()

    def terms(self) -> bytes:
        """All that it selects by, for a commitment."""
        times = (str(microseconds(t)) if t else "" for t in (self.asked, self.since, self.until))
        networks = (f"{each.bits}/{each.prefix}/{each.digest}" for each in self.networks)
        return framed(
            self.salt, *times, str(int(self.keep_out)), str(int(self.is_keyed)), *networks
        )

    @property
    def cutoff(self) -> int:
        """In microseconds, the end of the second in which it was asked."""
        return origins.microseconds(self.asked) + 10**6

    def lacking(self, known: Collection[str]) -> str:
        """What it goes by, and a store knows of none of its flows."""
        needed = {"addresses": self.networks, "times": self.since or self.until}
        return " or ".join(kind for kind, needs in needed.items() if needs and kind not in known)

    def opened(self, opening: bytes) -> "Selector":
        return replace(self, key=opening) if self.is_keyed else self

    def is_like(self, other: "Selector") -> bool:
        """Whether two orders ask for the same flows."""
        mine, theirs = ((set(s.networks), s.since, s.until, s.keep_out) for s in (self, other))
        return mine == theirs

    def covers(self, text: str) -> bool:
        named = network(text)
        return bool(AddressIndex([self]).naming(named.network_address.packed, named.prefixlen))

    def describe(self, addresses: Sequence[str] = ()) -> str:
        """Such as "of one address, from 2026-03-03 00:00 UTC on". `addresses` are its own."""
        whose = ", ".join(dict.fromkeys(map(_spelled, addresses))) or self._counted()
        start, end = (_shown(each) if each else "" for each in (self.since, self.until))
        if start:
            when = f"from {start} until {end}" if end else f"from {start} on"
        else:
            when = f"from before {end}" if end else ""
        return ", ".join(filter(None, [f"to or from {whose}" if whose else "", when]))

    def _counted(self) -> str:
        single = sum(each.prefix == each.bits for each in self.networks)
        kinds = (
            (single, "address", "addresses"),
            (len(self.networks) - single, "range of addresses", "ranges of addresses"),
        )
        return " and ".join(
            f"one {one}" if n == 1 else f"{n} {more}" for n, one, more in kinds if n
        )


class AddressIndex:
    """Finds an address among many selectors' with one hash for each key and length of prefix."""

    def __init__(self, selectors: Iterable[Selector]) -> None:
        self._tables: dict[tuple[bytes, int, int], dict[str, list[int]]] = {}
        for number, selector in enumerate(selectors):
            key = selector.key if selector.is_keyed else selector.salt
            for each in selector.networks:
                table = self._tables.setdefault((key, each.bits, each.prefix), {})
                table.setdefault(each.digest, []).append(number)

    def naming(self, address: bytes, prefix: int = 128) -> list[int]:
        """The places of the selectors that cover the address, or all of the range."""
        found = []
        for (key, bits, length), table in self._tables.items():
            if bits == 8 * len(address) and length <= prefix:
                found += table.get(_digest(key, address, length), [])
        return found


class Found(Struct, frozen=True):
    """What a search of one store, or of several, came to."""

    flows: _Count = 0
    unsearched: _Count = 0  # they lack the address or time to tell
    remembered: _Count = 0  # others, which only detection had kept, and which never trained

    def __add__(self, other: "Found") -> "Found":
        return Found(*map(sum, zip(astuple(self), astuple(other), strict=True)))


def order_and_statement(
    select: Callable[..., Selector], secret: bytes, salt: bytes
) -> tuple[Selector, Selector]:
    """One selector, to search by and for the receipt. `select` is `Selector.of` with its terms.

    All orders under one `secret` share their key, which keeps an `AddressIndex` quick.
    """
    order, stated = (select(salt, key=opening(secret, each)) for each in (b"orders", salt))
    return order, replace(stated, asked=order.asked, key=b"")


def opening(secret: bytes, salt: bytes) -> bytes:
    return hmac.digest(secret, b"rescind/opening" + salt, "sha256")[:16]


def period(
    since: Moment | None, until: Moment | None, calendar: Calendar
) -> tuple[datetime | None, datetime | None]:
    start = None if since is None else _instant(_written(since), calendar)
    if until is None:
        return start, None
    if len(end := _written(until)) <= len("2026-03-04"):
        end = str(parse_day(end) + timedelta(days=1))
    return start, _instant(end, calendar)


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


def reference_warnings(reference: str, addresses: Sequence[str]) -> list[str]:
    """A reference goes into the receipt as it is."""
    networks = list(map(network, addresses))
    words = re.findall(r"\d{1,3}(?:\.\d{1,3}){3}|[\da-f]*:[\da-f:]+", reference, re.IGNORECASE)
    written = (ipaddress.ip_address(each) for each in map(origins.address, words) if each)
    if any(address in each for address in written for each in networks):
        return ["WARNING: the reference holds an erased address, and every receipt will show it."]
    return []


def in_words(
    addresses: Sequence[str], since: Moment | None, until: Moment | None, calendar: Calendar
) -> str:
    """For a question: the flows as they were understood."""
    words = Selector.of(bytes(16), addresses, since, until, calendar=calendar).describe(addresses)
    is_local = any(origins.lacks_zone(_written(each)) for each in (since, until) if each)
    return f"{words} (as given in {calendar.zone_name})" if is_local else words


def parse_day(given: Moment) -> date:
    return _instant(_written(given), Calendar(timezone.utc)).date()


def _written(given: Moment) -> str:
    return given.isoformat() if isinstance(given, date) else str(given).strip()


def _instant(text: str, calendar: Calendar) -> datetime:
    if (
        not (found := origins.moment(text, Calendar(calendar.zone)))
        or not 1970 <= found.year < 9999
    ):
        raise InvalidInput(
            f"{text[:40]!r} is no time in ISO 8601; write the year first, as in 2026-03-04 or "
            "2026-03-04T09:30+01:00"
        )
    return found


def _committed(key: bytes, address: bytes, prefix: int) -> Committed:
    return Committed(8 * len(address), prefix, _digest(key, address, prefix))


def _digest(key: bytes, address: bytes, prefix: int) -> str:
    if spare := 8 * len(address) - prefix:
        address = (int.from_bytes(address, "big") >> spare << spare).to_bytes(len(address), "big")
    return hashlib.sha256(key + bytes([prefix]) + address).hexdigest()


def _spelled(text: str) -> str:
    found = network(text)
    return str(found.network_address if found.num_addresses == 1 else found)


def _shown(moment: datetime) -> str:
    clock = moment.astimezone(timezone.utc).replace(tzinfo=None).isoformat(" ")
    return f"{clock.removesuffix(':00')} UTC"
