"""A device's labelled flows. They are stored raw, because the encoder can change."""

import hashlib
import mmap
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
import numpy as np

from edge_sdk.common.learning.training import MOST_IN_MEMORY, Examples
from edge_sdk.common.storage.database import Database, temporary_database
from edge_sdk.common.storage.layout import packed
from edge_sdk.store.classes import ClassNames, forgotten_among
from protocol.arrays import Floats, Ints
from protocol.model.encoder import Encoder, Flows
from protocol.model.manifest import Classes

# It outlasts the rows, so that they do not come back unnoticed.
_WITHDRAWN = "CREATE TABLE withdrawn (digest BLOB PRIMARY KEY, withdrawal TEXT) WITHOUT ROWID"
SCHEMA = f"""
CREATE TABLE rows (
    digest BLOB, label INTEGER, numbers BLOB, words BLOB, copies INTEGER, held_out INTEGER,
    withdrawal TEXT DEFAULT '', corrected INTEGER DEFAULT 0, PRIMARY KEY (digest, label)
) WITHOUT ROWID;
{_WITHDRAWN}
"""
FROM_FORMAT_1 = (
    _WITHDRAWN,
    "INSERT OR IGNORE INTO withdrawn SELECT digest, withdrawal FROM rows WHERE withdrawal != ''",
    # Format 1 let a flow that was being withdrawn in again under another label.
    "UPDATE rows SET withdrawal = (SELECT withdrawal FROM withdrawn WHERE digest = rows.digest) "
    "WHERE withdrawal = '' AND digest IN (SELECT digest FROM withdrawn)",
)
MOST_VALUES = 2**25  # binds only for wide rows, such as images
_HELD_OUT_BELOW = 26  # of 256: a tenth of the rows never train, so audits have non-members
_PAGE = 512
_IN_QUARANTINE = "EXISTS (SELECT 1 FROM rows WHERE digest = ?1 AND withdrawal != '')"
_READMIT = f"DELETE FROM withdrawn WHERE digest = ?1 AND NOT {_IN_QUARANTINE}"
# The device's own withdrawal marks every row, also those that earlier ones still cover.
_COVERED = (
    "(withdrawal = ?1 OR withdrawal != '' AND "
    "(SELECT withdrawal FROM withdrawn WHERE digest = rows.digest) = ?1)"
)


@dataclass(frozen=True)
class Staged:
    """A source that has been read whole. Its labels index `names`."""

    connection: sqlite3.Connection
    names: list[str]

    def drop(self, is_unwanted: Callable[[bytes], bool]) -> int:
        """Leave flows out by their digests. Returns how many copies that were."""
        self.connection.execute("CREATE TABLE unwanted (digest PRIMARY KEY) WITHOUT ROWID")
        self.connection.executemany(
            "INSERT OR IGNORE INTO unwanted VALUES (?)",
            (
                row
                for row in self.connection.execute("SELECT digest FROM rows")
                if is_unwanted(*row)
            ),
        )
        return self.connection.execute("DELETE FROM rows WHERE digest IN unwanted").rowcount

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
        self.names = ClassNames(database)

    @contextmanager
    def staged(
        self, batches: Iterable[tuple[Flows, Ints]], names: list[str] | None = None
    ) -> Iterator[Staged]:
        """Read a whole source into a temporary file, before anything is stored or locked."""
        names = names or self._in_service()
        with temporary_database() as staging:
            staging.execute("CREATE TABLE rows (digest, label, numbers, words, held_out)")
            for flows, labels in batches:
                staging.executemany(
                    "INSERT INTO rows VALUES (?, ?, ?, ?, ?)",
                    (
                        (digest, int(label), numbers, words, digest[-1] < _HELD_OUT_BELOW)
                        for (digest, numbers, words), label in zip(
                            self._packed(flows), labels, strict=True
                        )
                    ),
                )
            yield Staged(staging, names)

    def merge(self, staged: Staged) -> int:
        """How many rows were new. Copies count within a source, so a second reading adds none.

        A flow that is held in quarantine stays out, under any label. One that was wiped is taken,
        and counts as withdrawn no more.
        """
        before, labels = self.total(), self.names.register(staged.names)
        grouped = staged.connection.execute(
            "SELECT digest, label, numbers, words, count(*), held_out FROM rows GROUP BY 1, 2"
        )
        self._database.execute_many(
            "INSERT INTO rows SELECT ?1, "
            "ifnull((SELECT label FROM rows WHERE digest = ?1 AND corrected), ?2), "
            f"?3, ?4, ?5, ?6, '', 0 WHERE NOT {_IN_QUARANTINE} "
            "ON CONFLICT (digest, label) DO UPDATE SET copies = max(copies, excluded.copies)",
            ((digest, labels[index], *rest) for digest, index, *rest in grouped),
        )
        if self.any_withdrawn():
            self._database.execute_many(
                _READMIT, staged.connection.execute("SELECT digest FROM rows")
            )
        return self.total() - before

    def correct(self, flows: Flows, index: int, names: list[str]) -> None:
        """Hold each flow under the class at `index` alone, whatever a file has said or will say."""
        label = self.names.register(names)[index]
        for digest, numbers, words in self._packed(flows):
            ((copies,),) = self._database.execute(
                "SELECT sum(copies) FROM rows WHERE digest = ?", digest
            )
            self._database.execute("DELETE FROM rows WHERE digest = ?", digest)
            self._database.execute(_READMIT, digest)
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, '', 1)",
                *(digest, label, numbers, words, copies or 1, digest[-1] < _HELD_OUT_BELOW),
            )

    def total(self) -> int:
        return int(self._database.execute("SELECT total(copies) FROM rows")[0][0])

    def distinct(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM rows")[0][0])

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
        self, encoder: Encoder, *, withdrawal: str = "", held_out: bool = False
    ) -> Examples:
        """Digests are keyed hashes, so the first `MOST_IN_MEMORY` are a uniform sample."""
        indices = {label: index for index, label in enumerate(self._labels()) if label is not None}
        covered = _COVERED if withdrawal else "withdrawal = ?1"
        chosen = f"FROM rows WHERE {covered} AND held_out = ?2 AND {_among(indices)}"
        with self._database.transaction():
            ((size,),) = self._database.execute(f"SELECT count(*) {chosen}", withdrawal, held_out)
            size = min(size, MOST_IN_MEMORY, MOST_VALUES // encoder.width)
            inputs = _returnable(size, encoder.width)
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
                inputs[page] = encoder.encode(_unpacked(numbers, words))
        return Examples(inputs, labels, copies)

    def pages(self, index: int, *, held_out: bool | None = None) -> Iterator[tuple[Flows, Ints]]:
        """A class's rows that are not withdrawn, with their copies: of one side, or of both."""
        last, label = b"", dict(enumerate(self._labels())).get(index)
        while found := self._database.execute(
            "SELECT digest, copies, numbers, words FROM rows WHERE digest > ? AND label = ? "
            "AND withdrawal = '' AND held_out = ifnull(?, held_out) ORDER BY digest LIMIT ?",
            *(last, label, held_out, _PAGE),
        ):
            (*_, last), copies, numbers, words = zip(*found, strict=True)
            yield _unpacked(numbers, words), np.array(copies, np.int64)

    def sample(self, index: int, most: int, *, held_out: bool) -> Iterator[Flows]:
        """Pages of a class's first distinct rows. Their order is that of keyed hashes."""
        for flows, _ in self.pages(index, held_out=held_out):
            yield flows[:most]
            if (most := most - len(flows)) <= 0:
                return

    def digests(self, flows: Flows) -> list[bytes]:
        return [digest for digest, _, _ in self._packed(flows)]

    def quarantine(self, withdrawal: str, digest: bytes) -> str | None:
        """Keep all copies of a flow out of training, and note that it was withdrawn.

        Returns the withdrawal that covers it, which may be an earlier one, or None if none can.
        """
        execute = self._database.execute
        if earlier := self.withdrawal_of(digest):
            return earlier
        ((holder,),) = execute("SELECT max(withdrawal) FROM rows WHERE digest = ?", digest)
        if holder != "":
            return str(holder) if holder else None
        execute("UPDATE rows SET withdrawal = ? WHERE digest = ?", withdrawal, digest)
        execute("INSERT INTO withdrawn VALUES (?, ?)", digest, withdrawal)
        return withdrawal

    def quarantine_all(self, withdrawal: str) -> None:
        self._database.execute("UPDATE rows SET withdrawal = ?", withdrawal)

    def covered_by(self, withdrawal: str) -> int:
        """How many of the withdrawal's rows are still held."""
        query = f"SELECT total(copies) FROM rows WHERE {_COVERED}"
        return int(self._database.execute(query, withdrawal)[0][0])

    def any_withdrawn(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM withdrawn LIMIT 1"))

    def withdrawal_of(self, digest: bytes) -> str | None:
        """The withdrawal of rows that named this flow, also if it has been wiped since."""
        found = self._database.execute("SELECT withdrawal FROM withdrawn WHERE digest = ?", digest)
        return str(found[0][0]) if found else None

    def delete_withdrawn(self, withdrawal: str) -> None:
        self._database.execute(f"DELETE FROM rows WHERE {_COVERED}", withdrawal)

    def delete_forgotten(self, classes: Classes) -> bool:
        """Whether there were any rows of the masked classes."""
        if not (labels := forgotten_among(self.names.listed(classes.names), classes)):
            return False
        with self._database.transaction():
            self._database.execute(f"DELETE FROM rows WHERE {_among(labels)}")
            return bool(self._database.execute("SELECT changes()")[0][0])

    def delete_all(self) -> None:
        self._database.execute("DELETE FROM rows")
        self._database.execute("DELETE FROM withdrawn")

    def _labels(self) -> list[int | None]:
        return self.names.labels(self._in_service())

    def _by_label(self, training_only: bool) -> dict[int | None, int]:
        return dict(
            self._database.execute(
                "SELECT label, sum(copies) FROM rows WHERE withdrawal = '' AND held_out <= ? "
                "GROUP BY label",
                not training_only,
            )
        )

    def _packed(self, flows: Flows) -> Iterator[tuple[bytes, bytes, bytes]]:
        for numbers, words in packed(flows):
            digest = hashlib.blake2b(numbers + words, digest_size=16, key=self._secret).digest()
            yield digest, numbers, words


def _among(labels: Iterable[int]) -> str:
    return f"label IN ({', '.join(map(str, labels))})"


def _returnable(rows: int, width: int) -> Floats:
    """Memory that goes back to the system when it is freed. glibc would keep twice as much."""
    pages = mmap.mmap(-1, max(1, 4 * rows * width), mmap.MAP_PRIVATE)
    return np.ndarray((rows, width), np.float32, pages)


def _unpacked(numbers: tuple[bytes, ...], words: tuple[bytes, ...]) -> Flows:
    return Flows(
        np.frombuffer(b"".join(numbers), "<f4").reshape(len(numbers), -1),
        np.array([msgspec.msgpack.decode(row) for row in words], object),
        np.full(len(numbers), "", object),
    )
