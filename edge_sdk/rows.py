"""A device's labelled flows. They are stored raw, because the encoder can change."""

import hashlib
import mmap
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec
import numpy as np

from edge_sdk.database import Database, temporary_database
from edge_sdk.training import Examples
from protocol.arrays import Floats, Ints
from protocol.encoder import Encoder, Flows
from protocol.errors import RescindError

SCHEMA = """
CREATE TABLE rows (
    digest BLOB, label INTEGER, numbers BLOB, words BLOB, copies INTEGER, held_out INTEGER,
    withdrawal TEXT DEFAULT '', corrected INTEGER DEFAULT 0, PRIMARY KEY (digest, label)
) WITHOUT ROWID
"""
MOST_IN_MEMORY = 30_000
MOST_VALUES = 2**25  # binds only for wide rows, such as images
_HELD_OUT_BELOW = 26  # of 256: a tenth of the rows never train, so audits have non-members
_PAGE = 512


class Rows:
    def __init__(self, database: Database, secret: bytes) -> None:
        self._database, self._secret = database, secret

    @contextmanager
    def staged(self, batches: Iterable[tuple[Flows, Ints]]) -> Iterator[sqlite3.Cursor]:
        """Read a whole source into a temporary file, before anything is stored or locked."""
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
            yield staging.execute(
                "SELECT digest, label, numbers, words, count(*), held_out FROM rows GROUP BY 1, 2"
            )

    def merge(self, staged: sqlite3.Cursor) -> int:
        """How many rows were new. Copies count within a source, so a second reading adds none."""
        before = self.total()
        self._database.execute_many(
            "INSERT INTO rows VALUES (?1, "
            "ifnull((SELECT label FROM rows WHERE digest = ?1 AND corrected), ?2), "
            "?3, ?4, ?5, ?6, '', 0) "
            "ON CONFLICT (digest, label) DO UPDATE SET copies = max(copies, excluded.copies)",
            staged,
        )
        return self.total() - before

    def correct(self, flows: Flows, label: int) -> None:
        """Hold each flow under `label` alone, whatever a file has said or will say."""
        for digest, numbers, words in self._packed(flows):
            ((copies, withdrawal),) = self._database.execute(
                "SELECT sum(copies), max(withdrawal) FROM rows WHERE digest = ?", digest
            )
            if withdrawal:
                raise RescindError("one of these flows is being withdrawn; nothing was labelled")
            self._database.execute("DELETE FROM rows WHERE digest = ?", digest)
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, '', 1)",
                *(digest, label, numbers, words, copies or 1, digest[-1] < _HELD_OUT_BELOW),
            )

    def total(self) -> int:
        return int(self._database.execute("SELECT total(copies) FROM rows")[0][0])

    def distinct(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM rows")[0][0])

    def counts(self, classes: int, *, training_only: bool) -> list[int]:
        found = dict(
            self._database.execute(
                "SELECT label, sum(copies) FROM rows WHERE withdrawal = '' AND held_out <= ? "
                "GROUP BY label",
                not training_only,
            )
        )
        return [found.get(label, 0) for label in range(classes)]

    def examples(
        self, encoder: Encoder, *, withdrawal: str = "", held_out: bool = False
    ) -> Examples:
        """Digests are keyed hashes, so the first `MOST_IN_MEMORY` are a uniform sample."""
        chosen = "FROM rows WHERE withdrawal = ? AND held_out = ?"
        with self._database.transaction():
            ((size,),) = self._database.execute(f"SELECT count(*) {chosen}", withdrawal, held_out)
            size = min(size, MOST_IN_MEMORY, MOST_VALUES // encoder.width)
            inputs = _returnable(size, encoder.width)
            labels, copies = np.empty(size, np.int64), np.empty(size, np.int64)
            for start in range(0, size, _PAGE):
                page = slice(start, min(start + _PAGE, size))
                found = self._database.execute(
                    f"SELECT label, copies, numbers, words {chosen} "
                    "ORDER BY digest, label LIMIT ? OFFSET ?",
                    *(withdrawal, held_out, page.stop - start, start),
                )
                labels[page], copies[page], numbers, words = zip(*found, strict=True)
                inputs[page] = encoder.encode(_unpacked(numbers, words))
        return Examples(inputs, labels, copies)

    def pages(self, label: int) -> Iterator[tuple[Flows, Ints]]:
        """Every row of a class that is not withdrawn, with its copies."""
        last = b""
        while found := self._database.execute(
            "SELECT digest, copies, numbers, words FROM rows "
            "WHERE digest > ? AND label = ? AND withdrawal = '' ORDER BY digest LIMIT ?",
            *(last, label, _PAGE),
        ):
            (*_, last), copies, numbers, words = zip(*found, strict=True)
            yield _unpacked(numbers, words), np.array(copies, np.int64)

    def quarantine(self, withdrawal: str, flows: Flows | None) -> int:
        """Keep all copies of `flows`, or all rows, out of training. Returns how many there are."""
        update = "UPDATE rows SET withdrawal = ? WHERE withdrawal = ''"
        if flows is None:
            self._database.execute(update, withdrawal)
        else:
            digests = ((withdrawal, digest) for digest, _, _ in self._packed(flows))
            self._database.execute_many(f"{update} AND digest = ?", digests)
        count = "SELECT total(copies) FROM rows WHERE withdrawal = ?"
        return int(self._database.execute(count, withdrawal)[0][0])

    def withdrawals_of(self, flows: Flows) -> list[str | None]:
        """For each flow, the withdrawal that covers it, '' if none does, None if it is not held."""
        query = "SELECT min(withdrawal) FROM rows WHERE digest = ?"
        return [self._database.execute(query, row[0])[0][0] for row in self._packed(flows)]

    def delete_withdrawn(self, withdrawal: str) -> None:
        self._database.execute("DELETE FROM rows WHERE withdrawal = ?", withdrawal)

    def keep_classes(self, labels: list[int]) -> None:
        marks = ", ".join("?" * len(labels))
        self._database.execute(f"DELETE FROM rows WHERE label NOT IN ({marks})", *labels)

    def delete_all(self) -> None:
        self._database.execute("DELETE FROM rows")

    def _packed(self, flows: Flows) -> Iterator[tuple[bytes, bytes, bytes]]:
        for numbers, words in packed(flows):
            digest = hashlib.blake2b(numbers + words, digest_size=16, key=self._secret).digest()
            yield digest, numbers, words


def packed(flows: Flows) -> Iterator[tuple[bytes, bytes]]:
    numbers = map(np.ndarray.tobytes, flows.numbers.astype("<f4"))
    return zip(numbers, map(msgspec.msgpack.encode, flows.words.tolist()), strict=True)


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
