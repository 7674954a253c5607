"""A gateway's limits and silences, which its owner or the fleet's operator may set."""

import secrets
import time

from protocol.errors import InvalidInput
from protocol.origins import LOCAL
from protocol.receipts.selector import Moment, Selector, network, period
from protocol.wire.messages import SilenceOrder

UNFAMILIAR = "unfamiliar"  # in place of a class
MOST_SILENCES = 1000
RANGES = {
    "threads": (1, 1024),
    "rows": (1, 2**40),
    "bytes_per_day": (0, 2**60),
    "keep_days": (0, 10_000),
    "keep_alive": (30, 1200),  # as AWS IoT takes it
}


def checked_limit(name: str, value: int) -> int:
    if name not in RANGES:
        raise InvalidInput(f"there is no limit {name[:40]!r}; use one of {', '.join(RANGES)}")
    least, most = RANGES[name]
    if not isinstance(value, int) or not least <= value <= most:
        raise InvalidInput(f"{name} must be a whole number from {least} to {most:,}")
    return int(value)


def new_silence(
    address: str, port: int | None, label: str | None, until: Moment | None
) -> SilenceOrder:
    if port is not None and not 0 <= port <= 65_535:
        raise InvalidInput(f"a port is from 0 to 65535, not {port}")
    named, (_, end) = network(address), period(None, until, LOCAL)
    spelled = str(named.network_address if named.num_addresses == 1 else named)
    if not is_in_force(silence := SilenceOrder(secrets.token_hex(4), spelled, port, label, end)):
        raise InvalidInput(f"{until} is over; give a later day, or none")
    return silence


def with_silence(held: list[SilenceOrder], new: SilenceOrder) -> list[SilenceOrder]:
    """It comes last. One for the same flows only gets the new end."""
    terms = new.address, new.port, new.label
    same = [each for each in held if (each.address, each.port, each.label) == terms]
    if len(others := [each for each in held if each not in same]) >= MOST_SILENCES:
        raise InvalidInput(f"there can be {MOST_SILENCES:,} silences at most; remove some")
    return [*others, SilenceOrder((same or [new])[0].id, *terms, new.until)]


def unerased(silences: list[SilenceOrder], selector: Selector) -> list[SilenceOrder]:
    """Less those that name an address which is erased for all time."""
    is_total = not (selector.since or selector.until)
    return [each for each in silences if not (is_total and selector.covers(each.address))]


def is_in_force(silence: SilenceOrder) -> bool:
    return silence.until is None or time.time() < silence.until.timestamp()


def in_words(silence: SilenceOrder) -> str:
    terms = (
        f"to or from {silence.address}",
        "" if silence.port is None else f"to port {silence.port}",
        f"of class {silence.label}" if silence.label else "",
        f"until {silence.until:%Y-%m-%d %H:%M} UTC" if silence.until else "",
    )
    return ", ".join(filter(None, terms)) + ("" if is_in_force(silence) else " (over)")
