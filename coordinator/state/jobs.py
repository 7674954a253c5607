"""Records of work, among which the unfinished are found without reading a year's history."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from edge_sdk.database import Database, Key, Records

T = TypeVar("T")


def schema(table: str) -> str:
    return f"""
    CREATE TABLE {table} (key PRIMARY KEY, unfinished INTEGER, record BLOB);
    CREATE INDEX unfinished_{table} ON {table} (key) WHERE unfinished
    """


class Jobs(Records[T]):
    def __init__(
        self, database: Database, table: str, kind: type[T], is_unfinished: Callable[[T], bool]
    ) -> None:
        super().__init__(database, table, kind)
        self._is_unfinished = is_unfinished

    def __setitem__(self, key: Key, record: T) -> None:
        self._database.execute(
            f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?, ?)",
            *(key, self._is_unfinished(record), msgspec.msgpack.encode(record)),
        )

    def unfinished(self) -> list[T]:
        query = f"SELECT record FROM {self._table} WHERE unfinished ORDER BY key"
        return self._decode(self._database.execute(query))
