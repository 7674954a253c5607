"""A device's labelled flows. They are stored raw, because the encoder can change."""

import hashlib
import itertools
import mmap
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from edge_sdk.common.learning.training import MOST_IN_MEMORY, Examples
from edge_sdk.common.storage import flow_origins
from edge_sdk.common.storage.database import Database, temporary_database
from edge_sdk.common.storage.layout import packed
from edge_sdk.store import arrivals, tallies
from edge_sdk.store.classes import ClassNames, forgotten_among
from protocol.arrays import Floats, Ints
from protocol.model.encoder import Encoder, Flows
from protocol.model.manifest import Classes
from protocol.origins import NOWHERE, Origin

# It outlasts the rows, so that they do not come back unnoticed. A flow that left its copies behind
# is noted under its row's digest, followed by one of its origin.
_WITHDRAWN = "CREATE TABLE withdrawn (digest BLOB PRIMARY KEY, withdrawal TEXT) WITHOUT ROWID"
_ORIGINS_FOLLOW = f"""CREATE TRIGGER places_follow AFTER DELETE ON rows BEGIN
    DELETE FROM places WHERE row = substr(old.digest, 1, {flow_origins.KEY}) AND label = old.label;
END"""
_CORRECTED = "CREATE INDEX corrected_rows ON rows (digest) WHERE corrected"
SCHEMA = f"""
CREATE TABLE rows (
    digest BLOB, label INTEGER, numbers BLOB, words BLOB, copies INTEGER, held_out INTEGER,
    withdrawal TEXT DEFAULT '', corrected INTEGER DEFAULT 0, added INTEGER DEFAULT 0,
    PRIMARY KEY (digest, label)
) WITHOUT ROWID;
{_WITHDRAWN}; {flow_origins.SCHEMA}; {_CORRECTED}; {_ORIGINS_FOLLOW}
"""
FROM_FORMAT_1 = (
    _WITHDRAWN,
    "INSERT OR IGNORE INTO withdrawn SELECT digest, withdrawal FROM rows WHERE withdrawal != ''",
    # Format 1 let a flow that was being withdrawn in again under another label.
    "UPDATE rows SET withdrawal = (SELECT withdrawal FROM withdrawn WHERE digest = rows.digest) "
    "WHERE withdrawal = '' AND digest IN (SELECT digest FROM withdrawn)",
)
FROM_FORMAT_2 = (
    "ALTER TABLE rows ADD COLUMN added INTEGER DEFAULT 0",
    flow_origins.SCHEMA,
    _CORRECTED,
    _ORIGINS_FOLLOW,
)
FROM_FORMAT_3 = (
    flow_origins.ADD_SINCE,
    *tallies.MIGRATION,
    *arrivals.MIGRATION,
    # The number of the last admission that saw it, for a row that nobody has labelled.
    "ALTER TABLE rows ADD COLUMN sampled INTEGER DEFAULT 0",
    "CREATE INDEX sampled_rows ON rows (sampled) WHERE sampled",
)
# Bits of the column `held_out`, each of which keeps a row from teaching the fleet. Bit 1 holds it
# back to judge models. A local row teaches only the site. One that has rolled out of the sample
# is kept only for as long as a model may hold it.
_LOCAL, ROLLED_OUT = 2, 4
# In the column `corrected`. A later file can change only the second.
BY_LABEL, BY_FILE = 1, 2
_MERGE = f"""
INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, '', 0, ?, ?, ?) ON CONFLICT (digest, label)
DO UPDATE SET sampled = excluded.sampled, held_out = held_out & ~{ROLLED_OUT},
since = CASE WHEN held_out & {ROLLED_OUT} THEN excluded.since ELSE since END,
copies = max(copies, excluded.copies, (
    SELECT ifnull(sum(copies), 0) FROM places
    WHERE row = substr(?1, 1, {flow_origins.KEY}) AND label = ?2
))"""
MOST_VALUES = 2**25  # binds only for wide rows, such as images
_HELD_OUT_BELOW = 26  # of 256: a tenth of the rows never train, so audits have non-members
_MOST_WITHDRAWN = 4096  # in memory; no method draws more
_MANY_VALUES = 2**19
_PAGE = 512
# The device's own withdrawal marks every row, also those that earlier ones still cover.
_COVERED = (
    "(withdrawal = ?1 OR withdrawal != '' AND "
    "(SELECT withdrawal FROM withdrawn WHERE digest = rows.digest) = ?1)"
)


Pages = Iterator[tuple[Flows, Ints]]  # rows, and their copies


@dataclass(frozen=True)
class Staged:
    """A source that has been read whole. Its labels index `names`."""

    connection: sqlite3.Connection
    names: list[str]

    def drop(self, is_unwanted: Callable[[bytes, int, bytes, bytes], bool]) -> int:
        """Leave flows out by their digests and origins. Returns how many that were."""
        self.connection.create_function("unwanted", 4, is_unwanted)
        query = "DELETE FROM rows WHERE unwanted(digest, time, source, destination)"
        return self.connection.execute(query).rowcount

    def pages(self) -> Iterator[list[tuple[Any, ...]]]:
        """Each row at each of its origins, with its copies there, and at all of them so far."""
        found = self.connection.execute(
            "SELECT digest, label, numbers, words, time, source, destination, count(*) "
            "FROM rows GROUP BY 1, 2, 5, 6, 7 ORDER BY 1, 2, 5, 6, 7"
        )
        last, so_far = None, 0
        while records := found.fetchmany(_PAGE):
            page = []
            for record in records:
                last, so_far = record[:2], record[-1] + (so_far if record[:2] == last else 0)
                page.append((*record, so_far))
            yield page

    def drop_forgotten(self, classes: Classes) -> int:
        labels = _among(forgotten_among(self.names, classes))
        return self.connection.execute(f"DELETE FROM rows WHERE {labels}").rowcount


class Rows:
    """Labels come and go as indices of the model in service, whose classes `in_service` names.

    Rows of a class that it lacks are set aside: only withdrawals and wipes reach them.
    """

    def __init__(
        self, database: Database, secret: bytes, in_service: Callable[[], list[str]]
    ) -> None:
        self._database, self._secret, self._in_service = database, secret, in_service
        self.names, self.origins = ClassNames(database), flow_origins.FlowOrigins(database)
        self.tallies, self.arrivals = tallies.Tallies(database), arrivals.Arrivals(database)

    @contextmanager
    def staged(
        self, batches: Iterable[tuple[Flows, Ints]], names: list[str] | None = None
    ) -> Iterator[Staged]:
        """Read a whole source into a temporary file, before anything is stored or locked."""
        names = names or self._in_service()
        with temporary_database() as staging:
            staging.execute(
                "CREATE TABLE rows (digest, numbers, words, label, time, source, destination)"
            )
            for flows, labels in batches:
                rows = zip(
                    self._packed(flows), labels.tolist(), flows.all_origins().tolist(), strict=True
                )
                staging.executemany(
                    "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)",
                    ((*row, label, *origin) for row, label, origin in rows),
                )
            yield Staged(staging, names)

    def merge(self, staged: Staged, *, with_origins: bool = True, sampled: int = 0) -> int:
        """How many flows were new. A second reading of one adds no copy.

        Only their origins tell equal flows of two sources apart; without, the larger count stands.
        A flow that is held in quarantine stays out, under any label. One that was wiped is taken,
        and counts as withdrawn no more.
        """
        before, labels, added = (
            self.total(),
            self.names.register(staged.names),
            self.arrivals.present(),
        )
        read, execute, since = staged.connection.execute, self._database.execute, self.tallies.next
        if self.any_quarantined():
            staged.drop(lambda digest, *_: self.holder(digest) is not None)
        corrected = dict(execute("SELECT digest, label FROM rows WHERE corrected"))
        for page in staged.pages():
            rows, placed = [], []
            for digest, index, numbers, words, at, source, destination, here, so_far in page:
                label = corrected.get(digest, labels[index])
                held_out = _is_held_out(digest)
                rows.append(
                    (digest, label, numbers, words, so_far, held_out, added, since, sampled)
                )
                if with_origins and (at or source or destination):
                    row = digest[: flow_origins.KEY]
                    placed.append((row, at, source, destination, label, here, since))
            self.origins.merge(placed)
            self._database.execute_many(_MERGE, {row[:2]: row for row in rows}.values())
        if self.any_withdrawn():
            for digest, *origin in read("SELECT digest, time, source, destination FROM rows"):
                self._readmit(digest, (*origin,))
        return self.total() - before

    def correct(self, flows: Flows, label: int, *, by: int, local: bool = False) -> None:
        """Hold each flow's features under this label alone."""
        execute = self._database.execute
        for (digest, numbers, words), origin in zip(
            self._packed(flows), origins_of(flows), strict=True
        ):
            ((copies, added),) = execute(
                "SELECT sum(copies), min(added) FROM rows WHERE digest = ?", digest
            )
            since, day = self.tallies.next, self.arrivals.present() if added is None else added
            held_out = _is_held_out(digest) | (_LOCAL if local else 0)
            placed = Counter({origin: 1} if not copies and origin != NOWHERE else {})
            arrived = dict[Origin, int]()
            for each in self.origins.of(digest):
                placed[each.origin] += each.copies
                arrived[each.origin] = min(each.since, arrived.get(each.origin, since))
            with self.tallies.replacing(digest):
                execute("DELETE FROM rows WHERE digest = ?", digest)
                execute(
                    "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, '', ?, ?, ?, 0)",
                    *(digest, label, numbers, words, copies or 1, held_out, by, day, since),
                )
            self._readmit(digest, origin)
            self.origins.merge(
                (digest[: flow_origins.KEY], *at, label, n, arrived.get(at, since))
                for at, n in placed.items()
            )

    def delete_copies(self, digest: bytes, label: int, copies: int, since: int = 0) -> None:
        """Tally `since` was the first to count them. `digest` may be only the beginning of one."""
        execute, row = self._database.execute, "digest BETWEEN ? AND ? AND label = ?"
        which = digest, last_with(digest), label
        execute(f"UPDATE rows SET copies = copies - ? WHERE {row}", copies, *which)
        execute(f"DELETE FROM rows WHERE {row} AND copies <= 0", *which)
        query = f"SELECT digest, copies, corrected FROM rows WHERE {row}"
        for whole, left, is_corrected in execute(query, *which):
            self.tallies.take(whole, None if is_corrected else label, copies, since, left)

    def total(self) -> int:
        return int(self._database.execute("SELECT total(copies) FROM rows")[0][0])

    def distinct(self) -> int:
        query = f"SELECT count(*) FROM rows WHERE held_out < {ROLLED_OUT}"
        return int(self._database.execute(query)[0][0])

    def local(self) -> int:
        query = f"SELECT count(*) FROM rows WHERE corrected AND held_out & {_LOCAL}"
        return int(self._database.execute(query)[0][0])

    def counts(self, classes: int, *, training_only: bool) -> list[int]:
        found, labels = self._by_label(training_only), dict(enumerate(self._labels()))
        return [found.get(labels.get(index), 0) for index in range(classes)]

    def set_aside(self) -> dict[str, int]:
        """How many rows wait, by the name of their class, for a model that has it."""
        if not (in_service := self._in_service()):
            return {}
        found, used = self._by_label(training_only=False), self.names.labels(in_service)
        listed = enumerate(self.names.listed(in_service))
        return {name: found[n] for n, name in listed if n in found and n not in used}

    def examples(
        self,
        encoder: Encoder,
        *,
        withdrawal: str = "",
        held_out: bool = False,
        compact: bool = False,
    ) -> Examples:
        """Digests are keyed hashes, so the first that fit are a uniform sample.

        If `compact`, many rows are kept as float16, which is still finer than the weights that
        they train. They become float32 as they are picked.
        """
        indices = {label: index for index, label in enumerate(self._labels()) if label is not None}
        covered = _COVERED if withdrawal else "withdrawal = ?1"
        chosen = f"FROM rows WHERE {covered} AND held_out = ?2 AND {_among(indices)}"
        with self._database.transaction():
            ((size,),) = self._database.execute(f"SELECT count(*) {chosen}", withdrawal, held_out)
            size = min(
                size,
                _MOST_WITHDRAWN if withdrawal else MOST_IN_MEMORY,
                MOST_VALUES // encoder.width,
            )
            is_halved = compact and size * encoder.width > _MANY_VALUES
            inputs = _returnable(size, encoder.width, np.dtype("f2" if is_halved else "f4"))
            labels, copies = np.empty(size, np.int64), np.empty(size, np.int64)
            for start in range(0, size, _PAGE):
                page = slice(start, min(start + _PAGE, size))
                found = self._database.execute(
                    f"SELECT label, copies, numbers, words {chosen} "
                    "ORDER BY digest, label LIMIT ?3 OFFSET ?4",
                    *(withdrawal, held_out, page.stop - start, start),
                )
                stored, copies[page], numbers, words = zip(*found, strict=True)
                labels[page] = [indices[label] for label in stored]
                inputs[page] = encoder.encode(unpacked(numbers, words))
        return Examples(inputs, labels, copies)

    def pages(self, index: int, *, held_out: bool | None = None) -> Pages:
        """A class's rows that are not withdrawn, with their copies: of one side, or of both."""
        return self._pages(index, "rows", "held_out = ifnull(?3, held_out & 1)", held_out)

    def counted_by(self, tally: int, index: int) -> Pages:
        """What is left of the rows of a class that this tally counted."""
        yield from self._pages(index, "rows", "NOT held_out AND since <= ?3", tally)
        yield from self._replaced_since(tally, index)

    def changes_since(self, tally: int, index: int) -> Pages:
        """The rows that are new or different, and with negative copies what those were before."""
        yield from self._pages(index, "rows", "NOT held_out AND since > ?3", tally)
        yield from ((flows, -copies) for flows, copies in self._replaced_since(tally, index))

    def teaching(self, index: int, most: int) -> Pages:
        """The rows of a class that `label` has named, and then others that train, up to `most`."""
        named = self._pages(index, "rows INDEXED BY corrected_rows", "corrected")
        others = self._pages(index, "rows", "NOT (corrected OR held_out)")
        return _first(itertools.chain(named, others), most)

    def sample(self, index: int, most: int, *, held_out: bool) -> Iterator[Flows]:
        """Pages of a class's first distinct rows. Their order is that of keyed hashes."""
        return (flows for flows, _ in _first(self.pages(index, held_out=held_out), most))

    def digests(self, flows: Flows) -> list[bytes]:
        return [digest for digest, _, _ in self._packed(flows)]

    def under(self, digests: Sequence[bytes], columns: str) -> list[Any]:
        """These columns of the rows that have any of a few hundred digests."""
        query = f"SELECT {columns} FROM rows WHERE digest IN ({', '.join('?' * len(digests))})"
        return self._database.execute(query, *digests)

    def quarantine(self, withdrawal: str, digest: bytes) -> str | None:
        """Keep all copies of a flow out of training, and note that it was withdrawn.

        Returns the withdrawal that covers it, which may be an earlier one, or None if none can.
        """
        execute = self._database.execute
        execute(
            "UPDATE rows SET withdrawal = ? WHERE digest = ? AND withdrawal = ''",
            withdrawal,
            digest,
        )
        if not execute("SELECT changes()")[0][0]:
            return self.withdrawal_of(digest) or self.holder(digest)
        self.note_withdrawn(withdrawal, digest, NOWHERE)
        return withdrawal

    def quarantine_all(self, withdrawal: str) -> None:
        self._in_slices("UPDATE rows SET withdrawal = ?1 WHERE 1", withdrawal)

    def covered_by(self, withdrawal: str) -> int:
        """How many of the withdrawal's rows are still held."""
        query = f"SELECT total(copies) FROM rows WHERE {_COVERED}"
        return int(self._database.execute(query, withdrawal)[0][0])

    def any_withdrawn(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM withdrawn LIMIT 1"))

    def any_quarantined(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM rows WHERE withdrawal != '' LIMIT 1"))

    def holder(self, digest: bytes) -> str | None:
        """The withdrawal under which the row is in quarantine."""
        query = "SELECT max(withdrawal) FROM rows WHERE digest = ?"
        return self._database.execute(query, digest)[0][0] or None

    def note_withdrawn(self, withdrawal: str, digest: bytes, origin: Origin) -> None:
        query = "INSERT OR REPLACE INTO withdrawn VALUES (?, ?)"
        self._database.execute(query, self._marked(digest, origin), withdrawal)

    def withdrawal_of(self, digest: bytes, origin: Origin = NOWHERE) -> str | None:
        """The withdrawal of rows that named this flow, also if it has been wiped since.

        Without an origin, a flow could be any of its copies.
        """
        among = "BETWEEN ? AND ?" if origin == NOWHERE else "IN (?, ?)"
        other = last_with(digest) if origin == NOWHERE else self._marked(digest, origin)
        query = f"SELECT withdrawal FROM withdrawn WHERE digest {among} LIMIT 1"
        found = self._database.execute(query, digest, other)
        return str(found[0][0]) if found else None

    def delete_withdrawn(self, withdrawal: str) -> None:
        self._in_slices(f"DELETE FROM rows WHERE {_COVERED}", withdrawal)

    def delete_forgotten(self, classes: Classes) -> bool:
        """Whether there were any rows of the masked classes."""
        if not (labels := forgotten_among(self.names.listed(classes.names), classes)):
            return False
        with self._database.transaction():
            if found := self._database.execute(
                f"SELECT 1 FROM rows WHERE {_among(labels)} LIMIT 1"
            ):
                self._in_slices(f"DELETE FROM rows WHERE {_among(labels)}")
            self._in_slices(f"DELETE FROM earlier_rows WHERE {_among(labels)}")
        return bool(found)

    def any_corrected_to_forgotten(self, classes: Classes) -> bool:
        forgotten = forgotten_among(self.names.listed(classes.names), classes)
        query = "SELECT DISTINCT label FROM rows INDEXED BY corrected_rows WHERE corrected"
        return bool(forgotten) and any(n in forgotten for (n,) in self._database.execute(query))

    def date_undated(self) -> None:
        """Format 2 kept no day, so its rows age from now on."""
        query = f"UPDATE rows SET added = ?1 WHERE {arrivals.UNDATED}"
        self._in_slices(query, self.arrivals.present())

    def delete_all(self) -> None:
        self.origins.delete_all()
        self._in_slices("DELETE FROM rows WHERE 1")
        self._database.execute("DELETE FROM withdrawn")

    def _in_slices(self, change: str, *values: object) -> None:
        """A statement holds in memory the pages that it changes, so each gets some of the rows."""
        part = f"{change} AND digest BETWEEN ?{len(values) + 1} AND ?{len(values) + 2}"
        with self._database.deleting():
            for first in (bytes([byte]) for byte in range(256)):
                self._database.execute(part, *values, first, last_with(first))

    def _replaced_since(self, tally: int, index: int) -> Pages:
        return self._pages(index, tallies.EARLIER_ROWS, "since <= ?3 AND until > ?3", tally)

    def _pages(self, index: int, table: str, condition: str, *values: object) -> Pages:
        last, label = b"", dict(enumerate(self._labels())).get(index)
        while found := self._database.execute(
            f"SELECT digest, copies, numbers, words FROM {table} WHERE digest > ?1 AND label = ?2 "
            f"AND withdrawal = '' AND {condition} ORDER BY digest LIMIT {_PAGE}",
            *(last, label, *values),
        ):
            (*_, last), copies, numbers, words = zip(*found, strict=True)
            yield unpacked(numbers, words), np.array(copies, np.int64)

    def _readmit(self, digest: bytes, origin: Origin) -> None:
        query = "DELETE FROM withdrawn WHERE digest IN (?, ?)"
        self._database.execute(query, digest, self._marked(digest, origin))

    def _marked(self, digest: bytes, origin: Origin) -> bytes:
        if origin == NOWHERE:
            return digest
        spelled = msgspec.msgpack.encode([digest, *origin])
        return digest + hashlib.blake2b(spelled, digest_size=8, key=self._secret).digest()

    def _labels(self) -> list[int | None]:
        return self.names.labels(self._in_service())

    def _by_label(self, training_only: bool) -> dict[int | None, int]:
        """In sixteen parts, since each is sorted in memory."""
        found = Counter[int | None]()
        for first in range(0, 256, 16):
            for label, copies in self._database.execute(
                "SELECT label, sum(copies) FROM rows WHERE withdrawal = '' AND held_out < ? "
                "AND digest BETWEEN ? AND ? GROUP BY label",
                *(
                    1 if training_only else ROLLED_OUT,
                    bytes([first]),
                    last_with(bytes([first + 15])),
                ),
            ):
                found[label] += copies
        return found

    def _packed(self, flows: Flows) -> Iterator[tuple[bytes, bytes, bytes]]:
        for numbers, words in packed(flows):
            digest = hashlib.blake2b(numbers + words, digest_size=16, key=self._secret).digest()
            yield digest, numbers, words


def origins_of(flows: Flows) -> list[Origin]:
    return list(map(tuple, flows.all_origins().tolist()))


def last_with(beginning: bytes) -> bytes:
    """No digest that begins so comes after this."""
    return beginning + b"\xff" * 16


def _first(pages: Pages, most: int) -> Pages:
    for flows, copies in pages:
        yield flows[:most], copies[:most]
        if (most := most - len(flows)) <= 0:
            return


def _is_held_out(digest: bytes) -> bool:
    return digest[-1] < _HELD_OUT_BELOW


def _among(labels: Iterable[int]) -> str:
    return f"label IN ({', '.join(map(str, labels))})"


def _returnable(rows: int, width: int, kind: np.dtype) -> Floats:
    """Memory that goes back to the system when it is freed. glibc would keep twice as much."""
    pages = mmap.mmap(-1, max(1, kind.itemsize * rows * width), mmap.MAP_PRIVATE)
    return np.ndarray((rows, width), kind, pages)


def unpacked(numbers: tuple[bytes, ...], words: tuple[bytes, ...]) -> Flows:
    return Flows(
        np.frombuffer(b"".join(numbers), "<f4").reshape(len(numbers), -1),
        np.array([msgspec.msgpack.decode(row) for row in words], object),
        np.full(len(numbers), "", object),
    )
