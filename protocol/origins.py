"""A flow's time and addresses, in one spelling whichever way they were written."""

import ipaddress
import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache

Place = tuple[int, bytes, bytes]  # microseconds since 1970, source, destination; 0 or b"": unknown

NOWHERE: Place = (0, b"", b"")
EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta(microseconds=1)
_MAPPED = bytes(10) + b"\xff\xff"
_DOTTED = re.compile(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})\.(\d{1,3})(:\d{1,5})?", re.ASCII)
_BRACKETED = re.compile(r"\[(.*)\](:\d{1,5})?", re.ASCII)
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)"
    r"(?:[T ] ?(\d\d)(?::?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)?)? ?(?:Z|UTC|([-+])(\d\d):?(\d\d)?)?)?",
    re.ASCII | re.IGNORECASE,
)
# From 1973 on, so that a count of seconds since a capture began is not taken for one.
_SINCE_EPOCH = re.compile(r"(\d{9,10})(\d{3}|\d{6}|\d{9})?(?:[.,](\d*))?", re.ASCII)


def place(time: str, source: str, destination: str) -> Place:
    return _microseconds(time), address(source), address(destination)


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


def moment(text: str) -> datetime | None:
    """From ISO 8601, in UTC unless it says otherwise."""
    if not (found := _YEAR_FIRST.fullmatch(text.strip())):
        return None
    *fields, fraction, sign, hours, minutes = found.groups("0")
    year, month, day, hour, minute, second = map(int, fields)
    offset = timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if sign == "-" else 1)
    try:
        written = datetime(
            year, month, day, hour, minute, second, _millionths(fraction), timezone.utc
        )
        return written - offset
    except (ValueError, OverflowError):
        return None


def microseconds(when: datetime) -> int:
    return (when - EPOCH) // _MICROSECOND


def _microseconds(text: str) -> int:
    """A date with its day or month first could be either, and stays unknown."""
    if not text:
        return 0
    if text.endswith("+00:00"):  # as the sensors' readers write it, which is quick to read
        with suppress(ValueError, TypeError):
            return microseconds(datetime.fromisoformat(text))
    if counted := _SINCE_EPOCH.fullmatch(text):
        seconds, smaller, fraction = counted.groups("")
        return int(seconds) * 10**6 + _millionths(smaller + fraction)
    return microseconds(when) if (when := moment(text)) else 0


def _millionths(fraction: str) -> int:
    return int(fraction[:6].ljust(6, "0"))
