"""What detection remembers: the latest flows, its notes on them, its place in each log, and counts.

It has a database of its own, so that detection never waits for the agent. Losing it loses no row.
"""

import itertools
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from edge_sdk.common.readers.following.tail import Cursor
from edge_sdk.common.storage.database import Database, Records
from edge_sdk.store.rows import MOST_VALUES
from protocol.arrays import Mask
from protocol.errors import NotFound, RescindError, StorageFault
from protocol.model.encoder import Flows
from protocol.origins import EARLIEST, NOWHERE, Clock, Origin

FORMAT = 1
DATABASE = "detect.db"
MOST_FLOWS = 100_000  # alerts, and as many other flows, which so never push an alert out
_ALERTS, _OTHERS = "flows", "other_flows"
MOST_FINDINGS = 1000
FINDING = "finding/"  # begins the key of a note whose flows `label` finds by the rest
_PAGES_AT_ONCE = 32
_SCHEMA = """
CREATE TABLE IF NOT EXISTS flows (key INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS other_flows (key INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS counts (hour, class, alerts, PRIMARY KEY (hour, class)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notes (key PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS silenced (key PRIMARY KEY, flows);
CREATE TABLE IF NOT EXISTS wiped (key PRIMARY KEY, at);
CREATE TABLE IF NOT EXISTS cursors (key PRIMARY KEY, record BLOB)
"""


Screen = Callable[[Flows], tuple[Mask, Flows]]  # which may be remembered, and what of those


class _Page(Struct, frozen=True):
    """Filed under the count of all flows so far in its table."""

    ids: list[str]
    numbers: bytes
    words: list[list[str]]
    origins: list[Origin] = msgspec.field(default_factory=list, name="places")
    written: float = 0.0


class NotedFlow(Struct, frozen=True, array_like=True, gc=False):
    id: str
    numbers: bytes
    words: list[str]
    origin: Origin


class Note(Struct, frozen=True):
    """Something that detection has made of flows. It goes whole when any of those has to."""

    flows: list[NotedFlow] = []
    others: list[Origin] = []  # of further flows, whose time or address the body holds
    labels: list[str] = []  # the classes that it names
    body: bytes = b""
    written: float = msgspec.field(default_factory=time.time)

    @property
    def origins(self) -> list[Origin]:
        return [*filter(any, (flow.origin for flow in self.flows)), *filter(any, self.others)]


NoteTest = Callable[[Note], bool]


def as_flows(noted: Sequence[NotedFlow]) -> Flows:
    return Flows(
        np.frombuffer(b"".join(flow.numbers for flow in noted), "<f4").reshape(len(noted), -1),
        np.array([flow.words for flow in noted], object),
        np.full(len(noted), "", object),
        np.array([flow.origin for flow in noted], object),
    )


class Journal:
    def __init__(self, folder: Path) -> None:
        self.database = Database(folder / DATABASE, FORMAT, _SCHEMA)
        self.database.execute("PRAGMA synchronous = NORMAL")  # spares a memory card
        self.cursors = Records(self.database, "cursors", list[Cursor])
        self.notes = Records(self.database, "notes", Note)
        self._pages = {table: Records(self.database, table, _Page) for table in (_ALERTS, _OTHERS)}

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

    def recall(self, ids: Iterable[str]) -> list[list[NotedFlow]]:
        """For each id, its flow or the flows that were kept of its finding."""
        wanted = dict.fromkeys(each.strip().lower() for each in ids)
        found = {name: note.flows for name in wanted if (note := self.notes.get(FINDING + name))}
        flows = self._flows(wanted)
        while len(found) < len(wanted) and (flow := next(flows, None)):
            found.setdefault(flow.id, [flow])
        if missing := [each for each in wanted if each not in found]:
            raise NotFound(
                f"{missing[0][:40]!r} is not the id of a recent flow or finding; "
                "nothing was labelled, so check it, or run `detect` on that flow's file again"
            )
        return list(found.values())

    def notes_under(self, prefix: str) -> Iterator[tuple[str, Note]]:
        """In the order in which they were last written."""
        query = "SELECT key FROM notes WHERE substr(key, 1, length(?1)) = ?1 ORDER BY rowid"
        for (key,) in self.database.execute(query, prefix):
            if note := self.notes.get(key):
                yield key, note

    def forget_notes(self, must_go: NoteTest) -> int:
        with self.database.transaction():
            doomed = [key for key, note in self.notes_under("") if must_go(note)]
            for key in doomed:
                del self.notes[key]
        return len(doomed)

    def forget_old_findings(self) -> None:
        self.database.execute(
            "DELETE FROM notes WHERE key IN "
            "(SELECT key FROM notes WHERE key GLOB ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            *(f"{FINDING}*", MOST_FINDINGS),
        )

    def origins(self) -> Iterator[tuple[str, Origin]]:
        """The id and origin of each flow that has one. Of some, a note holds no id."""
        for _, _, page in self._latest_first():
            yield from zip(page.ids, page.origins, strict=False)
        for _, note in self.notes_under(""):
            yield from ((flow.id, flow.origin) for flow in note.flows)
            yield from (("", origin) for origin in note.others)

    def forget_before(self, oldest: float, clock: Clock, must_go: NoteTest) -> None:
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
        if self.forget_notes(must_go) or aged:
            self.database.scrub()

    def _flows(self, ids: Container[str]) -> Iterator[NotedFlow]:
        for _, _, page in self._latest_first():
            size = len(page.numbers) // len(page.ids)
            for place in reversed([p for p, name in enumerate(page.ids) if name in ids]):
                numbers = page.numbers[place * size : (place + 1) * size]
                origin = page.origins[place] if page.origins else NOWHERE
                yield NotedFlow(page.ids[place], numbers, page.words[place], origin)
        for _, note in self.notes_under(FINDING):
            yield from (flow for flow in note.flows if flow.id in ids)

    def _latest_first(self) -> Iterator[tuple[str, int, _Page]]:
        decode = msgspec.msgpack.Decoder(_Page).decode
        for table, pages in self._pages.items():
            query = f"SELECT key, record FROM {table} WHERE key < ? ORDER BY key DESC LIMIT ?"
            before = pages.next_number()
            while rows := self.database.execute(query, before, _PAGES_AT_ONCE):
                yield from ((table, key, decode(record)) for key, record in rows)
                before = rows[-1][0]


def existing(folder: Path) -> Database:
    """To read from, without the write that opening a `Journal` takes."""
    return Database(folder / DATABASE, FORMAT)


def forget_flows(folder: Path, must_go: NoteTest) -> None:
    """All of them, since any may be a copy of a row that has to go, and the counts made of them.

    Notes are searched instead: a limit on age wipes daily, and must not end every finding.
    """

    def forget(journal: Journal) -> None:
        journal.database.execute("INSERT OR REPLACE INTO wiped VALUES (0, ?)", time.time())
        journal.forget_notes(must_go)
        _empty([_ALERTS, _OTHERS, "counts"], journal)

    with_journal(folder, forget)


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
    for table in tables:
        journal.database.execute(f"DELETE FROM {table}")
    journal.database.scrub()
