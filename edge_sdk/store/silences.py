"""Traffic that a site does not want to hear of. A silence teaches no model."""

import ipaddress
import secrets
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.storage.database import Database, Records
from edge_sdk.store.journal import Journal, existing
from protocol.errors import InvalidInput, NotFound, RescindError
from protocol.origins import LOCAL, address
from protocol.receipts.selector import Moment, Selector, network, period

MOST_SILENCES = 1000
_KEY = "silences"


class Silence(Struct, frozen=True, rename={"label": "class"}):
    id: str
    address: str  # or a range, at either end of a flow
    port: int | None = None  # of the destination
    label: str | None = None
    until: datetime | None = None
    flows: int = 0  # whose alerts it has silenced

    @classmethod
    def of(
        cls, address: str, port: int | None, label: str | None, until: Moment | None
    ) -> "Silence":
        if port is not None and not 0 <= port <= 65_535:
            raise InvalidInput(f"a port is from 0 to 65535, not {port}")
        named, (_, end) = network(address), period(None, until, LOCAL)
        spelled = str(named.network_address if named.num_addresses == 1 else named)
        if not (silence := cls(secrets.token_hex(4), spelled, port, label, end)).is_in_force:
            raise InvalidInput(f"{until} is over; give a later day, or leave --until out")
        return silence

    @property
    def is_in_force(self) -> bool:
        return self.until is None or time.time() < self.until.timestamp()

    def describe(self) -> str:
        terms = (
            f"to or from {self.address}",
            "" if self.port is None else f"to port {self.port}",
            f"of class {self.label}" if self.label else "",
            f"until {self.until:%Y-%m-%d %H:%M} UTC" if self.until else "",
        )
        return ", ".join(filter(None, terms))


class Silences:
    def __init__(self, database: Database) -> None:
        self._database, self._stored = database, Records(database, "meta", list[Silence])

    def values(self) -> list[Silence]:
        return self._stored.get(_KEY) or []

    def add(self, new: Silence) -> Silence:
        """One for the same flows only gets the new end."""
        with self._database.transaction():
            held = {(each.address, each.port, each.label): each for each in self.values()}
            terms = new.address, new.port, new.label
            held[terms] = replace(held.get(terms, new), until=new.until)
            if len(held) > MOST_SILENCES:
                raise InvalidInput(f"a device has at most {MOST_SILENCES:,} silences; remove some")
            self._stored[_KEY] = list(held.values())
        return held[terms]

    def remove(self, name: str) -> None:
        with self._database.transaction():
            kept = [each for each in self.values() if each.id != name.strip().lower()]
            if kept == self.values():
                raise NotFound(f"there is no silence {name[:40]!r}; `silence list` shows them")
            self._stored[_KEY] = kept

    def erase(self, selector: Selector) -> None:
        """Those that name an address which is erased for all time."""
        if not (selector.since or selector.until):
            self._stored[_KEY] = [s for s in self.values() if not selector.covers(s.address)]

    def delete_all(self) -> None:
        del self._stored[_KEY]


class Matcher:
    def __init__(self, silences: Iterable[Silence]) -> None:
        self.silences = list(silences)
        self._networks = [(network(each.address), each) for each in self.silences]
        self._naming = lru_cache(2**12)(self._search)

    def covering(self, origin: RawOrigin) -> list[Silence]:
        """Whatever class the flow is given."""
        named = self._naming(origin.src_ip) + self._naming(origin.dest_ip)
        return [each for each in named if each.port is None or str(each.port) == origin.dest_port]

    def _search(self, text: str) -> list[Silence]:
        if not (packed := address(text)):
            return []
        found = ipaddress.ip_address(packed)
        return [silence for named, silence in self._networks if found in named]


def count(journal: Journal, names: Iterable[str]) -> None:
    """One id for each flow."""
    journal.database.execute_many(
        "INSERT INTO silenced VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET flows = flows + ?2",
        Counter(names).items(),
    )


def with_counts(folder: Path, silences: list[Silence]) -> list[Silence]:
    counts: dict[str, int] = {}
    with suppress(RescindError, OSError), closing(existing(folder)) as database:
        counts = dict(database.execute("SELECT * FROM silenced"))
    return [replace(each, flows=counts.get(each.id, 0)) for each in silences]
