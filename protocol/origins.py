"""A flow's time and addresses, in one spelling whichever way they were written."""

import ipaddress
import re
import time
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from protocol.errors import InvalidInput

Origin = tuple[int, bytes, bytes]  # microseconds since 1970, source, destination; 0, b"": unknown

NOWHERE: Origin = (0, b"", b"")
EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
EARLIEST = 631_152_000 * 10**6  # 1990; a board that boots without a clock begins in 1970
NEVER = 2**63 - 1
DATE_ORDERS = ("day-first", "month-first")
_LEEWAY = 86_400 * 10**6
_MICROSECOND = timedelta(microseconds=1)
_MAPPED = bytes(10) + b"\xff\xff"
_DOTTED = re.compile(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})\.(\d{1,3})(:\d{1,5})?", re.ASCII)
_BRACKETED = re.compile(r"\[(.*)\](:\d{1,5})?", re.ASCII)
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)(?:(?:T|,? +)(\d\d?)(?::?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)?)?"
    r" ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)?)?",
    re.ASCII | re.IGNORECASE,
)
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)(.*)", re.ASCII)
_OFFSET = re.compile(r"([-+])([01]\d):?([0-5]\d)?|Z|UTC|GMT", re.ASCII | re.IGNORECASE)
# From 1973 on, so that a count of seconds since a capture began is not taken for one.
_SINCE_EPOCH = re.compile(r"(\d{9,10})(\d{3}|\d{6}|\d{9})?(?:[.,](\d*))?", re.ASCII)


class Calendar(NamedTuple):
    """How to read the times that do not say it themselves."""

    zone: tzinfo | None = None  # or else this machine's
    dates: str = ""  # one of `DATE_ORDERS`; without it, a date that ends in its year is unknown

    @classmethod
    def of(cls, time_zone: str | None = None, dates: str | None = None) -> "Calendar":
        if dates and dates not in DATE_ORDERS:
            raise InvalidInput(f"dates are {' or '.join(DATE_ORDERS)}, not {dates[:40]!r}")
        return cls(_zone(time_zone.strip()) if time_zone else None, dates or "")

    @property
    def zone_name(self) -> str:
        here = dict.fromkeys(time.tzname)
        return str(self.zone) if self.zone else f"this machine's zone ({'/'.join(here)})"


LOCAL = Calendar()


class Clock(NamedTuple):
    """When a store is searched, in microseconds."""

    now: int
    ahead: int = 0  # by how much its flows' times may run ahead of that

    @classmethod
    def here(cls, at_least: float = 0) -> "Clock":
        return cls(int(max(time.time(), at_least) * 10**6))

    @classmethod
    def at(cls, when: datetime) -> "Clock":
        return cls(microseconds(when))

    @property
    def moment(self) -> datetime:
        return EPOCH + timedelta(seconds=self.now // 10**6)

    @property
    def horizon(self) -> int:
        """No flow can have begun after this. A clock that was never set rules nothing out."""
        return self.now + _LEEWAY if self.now >= EARLIEST else NEVER

    def believes(self, when: int) -> bool:
        return EARLIEST <= when <= self.horizon


@lru_cache(2**14)
def address(text: str) -> bytes:
    """4 or 16 bytes, or none if it is no address. A mapped IPv6 address is its IPv4 one."""
    text = text.strip()
    if dotted := _DOTTED.fullmatch(text):  # padded with zeros too, which `ipaddress` refuses
        parts = list(map(int, dotted.groups()[:4]))
        return bytes(parts) if max(parts) < 256 else b""
    try:
        inner = bracketed[1] if (bracketed := _BRACKETED.fullmatch(text)) else text
        return ipaddress.IPv6Address(inner).packed.removeprefix(_MAPPED)
    except ValueError:
        return b""


def moment(text: str, calendar: Calendar = LOCAL) -> datetime | None:
    """In UTC. Of an hour that the end of summer time repeats, it is the first."""
    if not (found := _parts(text, calendar)):
        return None
    *fields, fraction, _, _ = found.groups("0")
    year, month, day, hour, minute, second = map(int, fields)
    if found["half"] and hour <= 12:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    try:
        zone = _zone(found["zone"]) if found["zone"] else calendar.zone
        written = datetime(year, month, day, hour, minute, second, _millionths(fraction), zone)
        return written.astimezone(timezone.utc)
    except (ValueError, OverflowError, OSError, InvalidInput):
        return None


def lacks_zone(text: str, calendar: Calendar = LOCAL) -> bool:
    found = _parts(text, calendar)
    return found is not None and not found["zone"]


def microseconds(when: datetime) -> int:
    return (when - EPOCH) // _MICROSECOND


def time_of(text: str, calendar: Calendar = LOCAL) -> int:
    """As an `Origin` has it."""
    if not text:
        return 0
    if text.endswith("+00:00"):  # as the sensors' readers write it, which is quick to read
        with suppress(ValueError, TypeError):
            return microseconds(datetime.fromisoformat(text))
    if counted := _SINCE_EPOCH.fullmatch(text):
        seconds, smaller, fraction = counted.groups("")
        return int(seconds) * 10**6 + _millionths(smaller + fraction)
    return microseconds(when) if (when := moment(text, calendar)) else 0


def _parts(text: str, calendar: Calendar) -> re.Match[str] | None:
    text = text.strip()
    if calendar.dates and (found := _YEAR_LAST.fullmatch(text)):
        first, second, year, rest = found.groups()
        day, month = (first, second) if calendar.dates == "day-first" else (second, first)
        text = f"{year if year[2:] else '20' + year}-{month:0>2}-{day:0>2}{rest}"
    return _YEAR_FIRST.fullmatch(text)


@lru_cache(64)
def _zone(name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups("0")
        size = timedelta(hours=int(hours), minutes=int(minutes))
        return timezone(-size if sign == "-" else size)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidInput(
            f"{name[:60]!r} is no time zone; write it like Europe/Berlin, UTC or +01:00"
        ) from None


def _millionths(fraction: str) -> int:
    return int(fraction[:6].ljust(6, "0"))
