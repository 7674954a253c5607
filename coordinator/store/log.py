"""The append-only log, and what its latest release lists of each device."""

import time
from collections.abc import Iterable

from edge_sdk.common.storage.database import Database, Records
from protocol.receipts.inputs import Listing
from protocol.receipts.log import Entry, leaf

SCHEMA = "CREATE TABLE log (place INTEGER PRIMARY KEY, entry BLOB UNIQUE)"


class Log:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._asked = Records(database, "meta", dict[str, int])
        self._listings = Records(database, "meta", list[Listing])

    def append(self, entry: Entry) -> None:
        self._database.execute("INSERT INTO log VALUES (NULL, ?)", leaf(entry))

    def leaves(self, until: Entry | None = None) -> list[bytes]:
        """All, or those up to an entry and with it."""
        found = [each for (each,) in self._database.execute("SELECT entry FROM log ORDER BY place")]
        return found[: found.index(leaf(until)) + 1] if until else found

    @property
    def listings(self) -> list[Listing]:
        return self._listings.get("listings") or []

    @listings.setter
    def listings(self, listings: list[Listing]) -> None:
        self._listings["listings"] = listings

    @property
    def asked(self) -> dict[str, int]:
        """By pseudonym, the serial of the latest task in which a device was asked to count."""
        return self._asked.get("asked") or {}

    def note_asking(self, pseudonyms: Iterable[str]) -> int:
        """A serial is taken from the clock, so that it still grows after a restore."""
        with self._database.transaction():
            asked = self.asked
            serial = max(time.time_ns() // 1000, max(asked.values(), default=0) + 1)
            self._asked["asked"] = asked | dict.fromkeys(pseudonyms, serial)
        return serial
