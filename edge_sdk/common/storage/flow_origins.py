"""When and between whom each stored flow ran. This table is read only to find flows to erase."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from edge_sdk.common.storage.database import Database
from protocol.origins import EARLIEST, Clock, Origin, microseconds
from protocol.receipts.selector import AddressIndex, Found, Selector

KEY = 8  # bytes of a row's digest
SCHEMA = """CREATE TABLE places (
    row BLOB, time INTEGER, source BLOB, destination BLOB, label INTEGER, copies INTEGER,
    PRIMARY KEY (row, time, source, destination, label)
) WITHOUT ROWID"""
ADD_SINCE = "ALTER TABLE places ADD COLUMN since INTEGER DEFAULT 0"
_KEY = "(row, time, source, destination, label)"
_PAGE = 4096


class OriginRow(NamedTuple):
    """Some copies of a row."""

    row: bytes
    time: int
    source: bytes
    destination: bytes
    label: int
    copies: int
    since: int = 0  # on a device, the first tally that could count them

    @property
    def origin(self) -> Origin:
        return self.time, self.source, self.destination


class FlowOrigins:
    def __init__(self, database: Database) -> None:
        self._database = database

    def merge(self, placed: Iterable[tuple[bytes, int, bytes, bytes, int, int, int]]) -> None:
        """In the form of `OriginRow`. A second reading adds no copies."""
        self._database.execute_many(
            f"INSERT INTO places VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT {_KEY} "
            "DO UPDATE SET copies = max(copies, excluded.copies)",
            placed,
        )

    def known(self) -> list[str]:
        kinds = {"addresses": "length(source) OR length(destination)", "times": "time"}
        exists = "SELECT 1 FROM places WHERE {} LIMIT 1".format
        return [kind for kind, test in kinds.items() if self._database.execute(exists(test))]

    def count(self, selector: Selector, clock: Clock, among: int) -> Found:
        """`among` is the number of all stored flows, with an origin or without."""
        with self._database.transaction():
            ((flows, decided),) = self._database.execute(
                "SELECT total(copies * hit), total(copies * (hit NOT NULL)) FROM "
                # The offset keeps SQLite from testing each flow once for each sum.
                f"(SELECT copies, {self._test(selector, clock)} AS hit FROM places "
                "LIMIT -1 OFFSET 0)"
            )
        return Found(int(flows), among - int(decided))

    def matching(self, selector: Selector, clock: Clock) -> Iterator[OriginRow]:
        """Within a transaction. They may be deleted as they come."""
        test, last = self._test(selector, clock), OriginRow(b"", 0, b"", b"", 0, 0)
        query = f"SELECT * FROM places WHERE {_KEY} > (?, ?, ?, ?, ?) AND {test} LIMIT {_PAGE}"
        while page := list(map(OriginRow._make, self._database.execute(query, *last[:5]))):
            yield from page
            last = page[-1]

    def of(self, row: bytes, like: Origin = (0, b"", b"")) -> list[OriginRow]:
        """Those that agree with `like` on all that both know."""
        found = self._database.execute(
            f"SELECT * FROM places WHERE row = ?1 AND {'time IN (?2, 0)' if like[0] else '?2 = 0'} "
            "AND (x'' IN (source, ?3) OR source = ?3) "
            "AND (x'' IN (destination, ?4) OR destination = ?4)",
            *(row[:KEY], *like),
        )
        return list(map(OriginRow._make, found))

    def copies(self, row: bytes, label: int) -> int:
        query = "SELECT total(copies) FROM places WHERE row = ? AND label = ?"
        return int(self._database.execute(query, row[:KEY], label)[0][0])

    def delete(self, placed: OriginRow) -> None:
        self._database.execute(f"DELETE FROM places WHERE {_KEY} = (?, ?, ?, ?, ?)", *placed[:5])

    def delete_rows(self, rows: Iterable[bytes]) -> None:
        self._database.execute_many("DELETE FROM places WHERE row = ?", ([r[:KEY]] for r in rows))

    def delete_label(self, label: int) -> None:
        self._database.execute("DELETE FROM places WHERE label = ?", label)

    def delete_all(self) -> None:
        self._database.execute("DELETE FROM places")

    def _test(self, selector: Selector, clock: Clock) -> str:
        """In SQL's three values: NULL where a flow lacks what it would take to tell."""
        naming = AddressIndex([selector]).naming
        named = lru_cache(2**14)(lambda address: bool(naming(address)) if address else None)
        self._database.define("named", named)
        valid = f"CASE WHEN time BETWEEN {EARLIEST} AND {clock.horizon} THEN time END"
        ends = ((">=", selector.since), ("<", selector.until))
        tests = [f"{valid} {sign} {microseconds(end)}" for sign, end in ends if end]
        if not selector.keep_out:  # a flow that is dated after this search is no later one
            later = f"{selector.cutoff + clock.ahead} AND {clock.now + clock.ahead}"
            tests.append(f"time NOT BETWEEN {later}")
        if selector.networks:
            tests.append("(named(source) OR named(destination))")
        return f"({' AND '.join(tests)})"
