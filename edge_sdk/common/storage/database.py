"""SQLite as both sides use it: durable, shared between processes, and really deleting."""

import os
import shutil
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from protocol.errors import Damaged, RescindError, StorageFault

T = TypeVar("T")
Key = str | int

_MOST_UNWRITTEN_PAGES = 2048  # 8 MiB
_BUSY_SECONDS, _RETRY_SECONDS = 60, 0.05


class Database:
    """Safe to use from any thread. Where this user may not write, it can still be read."""

    def __init__(
        self,
        path: Path,
        format_version: int,
        schema: str | None = None,
        migrations: Mapping[int, Sequence["Migration"]] = {},
    ) -> None:
        """Open the database, or create it if a `schema` is given.

        `migrations` hold, for each older format, the steps that lead to the next. A database
        that is read-only stays in its older format.
        """
        self._path, self._lock = path, threading.RLock()
        if schema:
            path.touch(mode=0o600)
        self.read_only = not all(
            os.access(place, os.W_OK, effective_ids=True) for place in (path, path.parent)
        )
        try:
            self._connect()
            if schema:
                self._connection.executescript(
                    f"PRAGMA journal_mode = WAL; {schema}; PRAGMA user_version = {format_version}"
                )
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from error
        if self.format in migrations and not self.read_only:
            with self.transaction():  # one for all steps, so a kill leaves the old release's folder
                while (found := self.format) in migrations:  # unless another process was first
                    for step in (*migrations[found], f"PRAGMA user_version = {found + 1}"):
                        if isinstance(step, str):
                            self.execute(step)
                        else:
                            step(self)
        if (found := self.format) not in (format_version, *migrations):
            self.close()
            advice = "upgrade Rescind" if found > format_version else "it is damaged"
            raise Damaged(f"{path} has format {found}, not {format_version}; {advice}")

    def execute(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                if self._unshared and self._unshared != self._files() and not self._in_transaction:
                    self._connection.close()
                    self._connect()
                return self._connection.execute(sql, parameters).fetchall()
            except sqlite3.DatabaseError as error:
                raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction():
            self._connection.executemany(sql, rows)

    def define(self, name: str, function: Callable[[Any], Any]) -> None:
        """For the statements of the transaction in hand."""
        with self._lock:
            self._connection.create_function(name, 1, function)

    @contextmanager
    def transaction(self, *, rehearsal: bool = False) -> Iterator[None]:
        """All or nothing; for a rehearsal, nothing. One inside another is part of the outer one."""
        with self._lock:
            if self._in_transaction:
                yield
                return
            self.execute("BEGIN" if self.read_only else "BEGIN IMMEDIATE")
            try:
                with self._connection:
                    yield
                    if rehearsal:
                        self._connection.rollback()
            except sqlite3.DatabaseError as error:
                raise self._explain(error) from error

    @contextmanager
    def deleting(self) -> Iterator[None]:
        """A transaction that logs a page only once all that goes has left it, if memory allows."""
        with self.transaction():
            self.execute(f"PRAGMA cache_spill = {_MOST_UNWRITTEN_PAGES}")
            try:
                yield
            finally:
                self.execute("PRAGMA cache_spill = 1")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """For long reading: one moment's state, while other processes go on writing."""
        with self._lock:
            self.execute("BEGIN")
            try:
                yield
            finally:
                self._connection.rollback()

    def check(self) -> None:
        """Read every page, so that damage shows before anything is written."""
        if (found := self.execute("PRAGMA quick_check(1)")) != [("ok",)]:
            raise self.damaged(" ".join(found[0][0].split()))

    def damaged(self, how: object) -> RescindError:
        return Damaged(f"{self._path} is damaged ({how}); restore it from a backup")

    def scrub(self, *, rebuild: bool = True) -> None:
        """Leave no copy of what was deleted.

        The write-ahead log holds old pages. And SQLite zeroes a deleted record, but not the place
        that it had before a page was split: only rebuilding the file does.
        """
        if rebuild:
            self._rebuild()
        # Beside another writer's checkpoint this fails at once, without waiting for the lock.
        deadline = time.monotonic() + _BUSY_SECONDS
        while self.execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() >= deadline:
                raise StorageFault("another program holds the database open for reading; close it")
            time.sleep(_RETRY_SECONDS)

    def lack_of_room(self) -> str:
        """Why the file could not be rebuilt now. That takes a temporary copy and a logged one."""
        folders = self._path.parent, _temporary_folder()
        shares_disk = len({folder.stat().st_dev for folder in folders}) == 1
        needed = self.size * (2 if shares_disk else 1)
        for folder in folders:
            if (free := shutil.disk_usage(folder).free) < needed:
                return f"a wipe needs {needed:,} free bytes in {folder}, which has {free:,}"
        return ""

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @property
    def format(self) -> int:
        return int(self.execute("PRAGMA user_version")[0][0])

    @property
    def size(self) -> int:
        """In bytes, less the free pages."""
        pages, free, page = (
            self.execute(f"PRAGMA {name}")[0][0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * page)

    @property
    def _in_transaction(self) -> bool:
        return self._connection.in_transaction

    def _rebuild(self) -> None:
        if lack := self.lack_of_room():
            raise StorageFault(f"cannot rebuild {self._path}: {lack}; make room")
        with self._lock:
            self.execute("PRAGMA temp_store = FILE")  # the copy holds only what stays
            try:
                self.execute("VACUUM")
            finally:
                self.execute("PRAGMA temp_store = MEMORY")

    def _connect(self) -> None:
        """SQLite shares a database through its log and the log's index, which a reader cannot make.

        Without them no writer is at work, so it reads unshared until the files change.
        """
        # A statement keeps the old form of the pages that it changes, and must not spill those.
        pragmas = "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA synchronous = FULL"
        options = "mode=rw"
        self._unshared: list[int | None] | None = None
        if self.read_only:
            _, log, index = files = self._files()
            options = "mode=ro"
            if log is None:
                self._unshared, options = files, "immutable=1"
            elif index is None:  # a copy of a folder in use; this keeps the index in memory
                self._unshared, options = files, "mode=ro&vfs=unix-none"
                pragmas = "PRAGMA locking_mode = EXCLUSIVE"
        self._connection = sqlite3.connect(
            f"{self._path.absolute().as_uri()}?{options}",
            uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False,
        )  # fmt: skip
        self._connection.executescript(pragmas)

    def _files(self) -> list[int | None]:
        return [_changed_at(Path(f"{self._path}{ending}")) for ending in ("", "-wal", "-shm")]

    def _explain(self, error: sqlite3.DatabaseError) -> RescindError:
        if self.read_only and isinstance(error, sqlite3.OperationalError):
            return StorageFault(
                f"cannot use {self._path}, which is read-only here ({error}); "
                "run this as the folder's owner, where it can be written"
            )
        if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):
            return StorageFault(f"cannot use {self._path}: {error}; check the space on its disk")
        return self.damaged(error)


Migration = str | Callable[[Database], None]  # a statement, or what SQL cannot do


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _temporary_folder() -> Path:
    """SQLite's own choice, which differs from Python's (sqlite.org/tempfiles.html)."""
    named = (os.environ.get(name, "") for name in ("SQLITE_TMPDIR", "TMPDIR"))
    places = map(Path, filter(None, (*named, "/var/tmp", "/usr/tmp", "/tmp")))
    return next((place for place in places if place.is_dir() and os.access(place, os.W_OK)), Path())


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("")) as connection:
            yield connection
    except sqlite3.OperationalError as error:
        raise StorageFault(f"cannot keep a temporary file: {error}; make room") from error


class Records(Generic[T]):
    """A table of typed documents, declared as `(key PRIMARY KEY, record BLOB)`."""

    def __init__(self, database: Database, table: str, kind: type[T]) -> None:
        self._database, self._table = database, table
        self._decoder = msgspec.msgpack.Decoder(kind)

    def __getitem__(self, key: Key) -> T:
        record = self.get(key)
        if record is None:
            raise KeyError(key)
        return record

    def __setitem__(self, key: Key, record: T) -> None:
        self._database.execute(
            f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)",
            key,
            msgspec.msgpack.encode(record),
        )

    def __delitem__(self, key: Key) -> None:
        self._database.execute(f"DELETE FROM {self._table} WHERE key = ?", key)

    def __len__(self) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {self._table}")[0][0])

    def get(self, key: Key) -> T | None:
        rows = self._database.execute(f"SELECT record FROM {self._table} WHERE key = ?", key)
        return self._decode(rows)[0] if rows else None

    def values(self) -> list[T]:
        return self._decode(
            self._database.execute(f"SELECT record FROM {self._table} ORDER BY key")
        )

    def under(self, prefix: str) -> dict[str, T]:
        """By the rest of its key, each record whose key begins so."""
        query = f"SELECT key, record FROM {self._table} WHERE key >= ? AND key < ?"
        rows = self._database.execute(query, prefix, prefix + chr(sys.maxunicode))
        records = self._decode([row[1:] for row in rows])
        return {row[0].removeprefix(prefix): each for row, each in zip(rows, records, strict=True)}

    def as_written(self) -> list[T]:
        """The one that was last written comes last."""
        return self._decode(
            self._database.execute(f"SELECT record FROM {self._table} ORDER BY rowid")
        )

    def next_number(self) -> int:
        return int(
            self._database.execute(f"SELECT ifnull(max(key), 0) + 1 FROM {self._table}")[0][0]
        )

    @contextmanager
    def edit(self, key: Key) -> Iterator[T]:
        """Read, change and write one record without losing another process's change."""
        with self._database.transaction():
            record = self[key]
            yield record
            self[key] = record

    def _decode(self, rows: list[tuple[bytes]]) -> list[T]:
        try:
            return [self._decoder.decode(record) for (record,) in rows]
        except msgspec.DecodeError as error:
            raise self._database.damaged(f"in {self._table}: {error}") from error
