"""What detection remembers: the latest flows, how far it has read each log, and counts of alerts.

It has a database of its own, so that detection never waits for the agent. Losing it loses no row.
"""

import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from edge_sdk.common.readers.following.tail import Cursor
from edge_sdk.common.storage.database import Database, Key, Records
from edge_sdk.store.rows import MOST_VALUES
from protocol.arrays import Mask
from protocol.errors import NotFound, RescindError, StorageFault
from protocol.model.encoder import Flows
from protocol.origins import EARLIEST, Clock, Origin

FORMAT = 1
DATABASE = "detect.db"
MOST_FLOWS = 100_000  # alerts, and as many other flows, which so never push an alert out
_ALERTS, _OTHERS = "flows", "other_flows"
_PAGES_AT_ONCE = 32
_SCHEMA = """
CREATE TABLE IF NOT EXISTS flows (key INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS other_flows (key INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS counts (hour, class, alerts, PRIMARY KEY (hour, class)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS wiped (key PRIMARY KEY, at);
CREATE TABLE IF NOT EXISTS cursors (key PRIMARY KEY, record BLOB)
"""


Screen = Callable[[Flows], tuple[Mask, Flows]]  # which may be remembered, and what of those
PutOff = Callable[[Callable[[], None]], None]


class _Page(Struct, frozen=True):
    """Filed under the count of all flows so far in its table."""

    ids: list[str]
    numbers: bytes
    words: list[list[str]]
    origins: list[Origin] = msgspec.field(default_factory=list, name="places")
    written: float = 0.0


class Journal:
    def __init__(self, folder: Path) -> None:
        self.database = Database(folder / DATABASE, FORMAT, _SCHEMA)
        self.database.execute("PRAGMA synchronous = NORMAL")  # spares a memory card
        self.cursors = Records(self.database, "cursors", list[Cursor])
        self._pages = {table: Records(self.database, table, _Page) for table in (_ALERTS, _OTHERS)}

    def saving_cursors_by(self, put_off: PutOff) -> "Journal":
        """For a follower whose alerts wait: a crash must repeat those, not lose them."""
        journal = copy.copy(self)
        journal.cursors = _LateCursors(self.database, put_off)
        return journal

    def remember(self, ids: list[str], flows: Flows, screen: Screen, *, alerted: bool) -> None:
        pages = self._pages[table := _ALERTS if alerted else _OTHERS]
        most = min(MOST_FLOWS, MOST_VALUES // flows.numbers.shape[1])
        with self.database.transaction():  # which an erasure waits for, before it empties this
            kept, flows = screen(flows)
            if not (ids := list(itertools.compress(ids, kept))):
                return
            numbers, count = flows.numbers.astype("<f4").tobytes(), pages.next_number() - 1
            origins = [] if flows.origins is None else flows.origins.tolist()
            pages[count + len(ids)] = _Page(
                ids, numbers, flows.words.tolist(), origins, time.time()
            )
            self.database.execute(f"DELETE FROM {table} WHERE key <= ?", count + len(ids) - most)

    def wiped_at(self) -> float:
        """Flows that were scored before then, and are not yet written, must not be."""
        return float(self.database.execute("SELECT total(at) FROM wiped")[0][0])

    def recall(self, ids: Iterable[str]) -> Flows:
        wanted, found = dict.fromkeys(each.strip().lower() for each in ids), dict[str, Flows]()
        for _, _, page in self._latest_first():
            places = {each: place for place, each in enumerate(page.ids) if each in wanted}
            for place in (places[each] for each in places if each not in found):
                numbers = np.frombuffer(page.numbers, "<f4").reshape(len(page.ids), -1)[[place]]
                words, blank = np.array([page.words[place]], object), np.array([""], object)
                seen = np.array([page.origins[place]], object) if page.origins else None
                found[page.ids[place]] = Flows(numbers, words, blank, seen)
            if len(found) == len(wanted):
                break
        if missing := [each for each in wanted if each not in found]:
            raise NotFound(
                f"{missing[0][:40]!r} is not the id of a flow that was scored lately; "
                "nothing was labelled, so check it, or run `detect` on that flow's file again"
            )
        return Flows.concatenate(list(found.values()))

    def origins(self) -> Iterator[tuple[str, Origin]]:
        """The id and origin of each flow that has one."""
        for _, _, page in self._latest_first():
            yield from zip(page.ids, page.origins, strict=False)

    def forget_before(self, oldest: float, clock: Clock) -> None:
        """Each page that was written before then, or at an impossible time, or has such a flow."""
        aged = [
            (table, key)
            for table, key, page in self._latest_first()
            if not oldest <= page.written <= clock.horizon / 10**6
            or any(EARLIEST <= origin[0] < oldest * 10**6 for origin in page.origins)
        ]
        with self.database.transaction():
            for table, key in aged:
                del self._pages[table][key]
        if aged:
            self.database.scrub()

    def _latest_first(self) -> Iterator[tuple[str, int, _Page]]:
        decode = msgspec.msgpack.Decoder(_Page).decode
        for table, pages in self._pages.items():
            query = f"SELECT key, record FROM {table} WHERE key < ? ORDER BY key DESC LIMIT ?"
            before = pages.next_number()
            while rows := self.database.execute(query, before, _PAGES_AT_ONCE):
                yield from ((table, key, decode(record)) for key, record in rows)
                before = rows[-1][0]


class _LateCursors(Records[list[Cursor]]):
    def __init__(self, database: Database, put_off: PutOff) -> None:
        super().__init__(database, "cursors", list[Cursor])
        self._put_off = put_off

    def __setitem__(self, key: Key, record: list[Cursor]) -> None:
        write, as_they_are = super().__setitem__, copy.deepcopy(record)

        def save() -> None:
            with suppress(StorageFault):  # a full disk must not stop detection
                write(key, as_they_are)

        self._put_off(save)


def existing(folder: Path) -> Database:
    """To read from, without the write that opening a `Journal` takes."""
    return Database(folder / DATABASE, FORMAT)


def forget_flows(folder: Path) -> None:
    """All of them, since any may be a copy of a row that has to go, and the counts made of them."""
    with_journal(folder, partial(_empty, [_ALERTS, _OTHERS, "counts"]))


def forget_counts(folder: Path) -> None:
    with_journal(folder, partial(_empty, ["counts"]))


def with_journal(folder: Path, work: Callable[[Journal], object]) -> None:
    """If there is one. One that is damaged is deleted."""
    if not (folder / DATABASE).exists():
        return
    try:
        with closing((journal := Journal(folder)).database):
            work(journal)
    except StorageFault:
        raise
    except (RescindError, msgspec.DecodeError):
        for file in folder.glob(f"{DATABASE}*"):
            file.unlink()


def _empty(tables: list[str], journal: Journal) -> None:
    if _ALERTS in tables:
        journal.database.execute("INSERT OR REPLACE INTO wiped VALUES (0, ?)", time.time())
    for table in tables:
        journal.database.execute(f"DELETE FROM {table}")
    journal.database.scrub()
