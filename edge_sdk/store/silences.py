"""Traffic that a site does not want to hear of. A silence teaches no model."""

import ipaddress
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import asdict, astuple, replace

from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.storage.database import Database, Records
from edge_sdk.store.journal import Journal, existing
from protocol.errors import NotFound, RescindError, WrongState
from protocol.origins import address
from protocol.receipts.selector import Selector, network
from protocol.settings import unerased, with_silence
from protocol.wire.messages import SilenceOrder

_OWN, _ORDERED = "silences", "ordered silences"


class Silence(SilenceOrder, frozen=True):
    flows: int = 0  # whose alerts it has silenced
    is_ordered: bool = False  # by the fleet's operator


class Silences:
    """The owner's, and those that the operator has ordered."""

    def __init__(self, database: Database) -> None:
        self._database, self._stored = database, Records(database, "meta", list[SilenceOrder])

    def values(self) -> list[Silence]:
        return [
            Silence(**asdict(each), is_ordered=key == _ORDERED)
            for key in (_OWN, _ORDERED)
            for each in self._stored.get(key) or []
        ]

    def add(self, new: SilenceOrder) -> Silence:
        with self._database.transaction():
            self._stored[_OWN] = held = with_silence(self._stored.get(_OWN) or [], new)
        return Silence(*astuple(held[-1]))

    def remove(self, name: str) -> None:
        with self._database.transaction():
            found = next((each for each in self.values() if each.id == name.strip().lower()), None)
            if found is None:
                raise NotFound(f"there is no silence {name[:40]!r}; `silence list` shows them")
            if found.is_ordered:
                raise WrongState("the operator set that silence; `limits --no-orders` refuses all")
            self._stored[_OWN] = [each for each in self._stored[_OWN] if each.id != found.id]

    def take_ordered(self, silences: list[SilenceOrder]) -> None:
        self._stored[_ORDERED] = silences

    def erase(self, selector: Selector) -> None:
        for key in (_OWN, _ORDERED):
            self._stored[key] = unerased(self._stored.get(key) or [], selector)

    def delete_all(self) -> None:
        del self._stored[_OWN], self._stored[_ORDERED]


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
