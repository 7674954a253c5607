"""The change log: who did what to the fleet, and when."""

import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from coordinator.store.records import now
from coordinator.wording import abridged
from edge_sdk.common.storage.database import Database, Records
from protocol.errors import InvalidInput, NotFound, RescindError, WrongState

_PREFIX = "change/"
_SUBJECTS = ("name", "names", "devices")  # details that speak for themselves
REFUSALS = (InvalidInput, NotFound, WrongState)  # after which nothing has changed


class Author(Struct, frozen=True):
    name: str  # of a token, a device, or an account on the server
    role: str
    by: Literal["shell", "Python", "API", "console", "device"]
    groups: list[str] = []  # to which a token is confined

    @classmethod
    def owner(cls, by: Literal["shell", "Python"]) -> "Author":
        """Whoever opened the folder. Under sudo, that is the person, not the service's account."""
        name = f"uid {os.getuid()}"  # a container may have no name for it
        with suppress(KeyError):
            name = pwd.getpwuid(os.getuid()).pw_name
        return cls(os.environ.get("SUDO_USER") or name, "owner", by)

    @property
    def is_remote(self) -> bool:
        return self.by in ("API", "console")


class Change(Struct):
    number: int
    made: datetime
    author: Author
    action: str  # the name of a command
    details: dict[str, Any] = {}
    outcome: Literal["begun", "done", "unfinished"] = "begun"
    request: int | None = None  # that it filed
    run: int | None = None  # that it queued or settled
    model: str | None = None  # that was in service after it, if it may release one

    def in_words(self) -> str:
        def told(name: str, value: object) -> str:
            shown = abridged(list(map(str, value)), 5) if isinstance(value, list) else value
            if name in _SUBJECTS:
                return str(shown)
            words = name.replace("_", " ")
            return words if value is True else f"{words} {shown}"

        results = {"request": self.request, "run": self.run, "model": self.model}
        facts = [*self.details.items(), *results.items()]
        return "; ".join(told(name, value) for name, value in facts if value is not None)


class ChangeLog:
    """It lies among the fleet's other records, so that a backup holds it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._records = Records(database, "meta", Change)

    def __len__(self) -> int:
        return int(self._select("count(*)", "")[0][0])

    def get(self, number: int) -> Change | None:
        return self._records.get(_key(number))

    def latest(self, skip: int, count: int) -> list[Change]:
        """The newest first."""
        keys = self._select("key", "ORDER BY key DESC LIMIT ? OFFSET ?", count, skip)
        return list(filter(None, (self._records.get(key) for (key,) in keys)))

    @contextmanager
    def entry(self, author: Author, action: str, details: Mapping[str, object]) -> Iterator[Change]:
        """Written before the block, so that no crash hides a change, and dropped if it refuses.

        The details wait until the end: those of a refused change may be a secret in a wrong field.
        """
        with self._database.transaction():
            last = self.latest(0, 1)
            change = Change(last[0].number + 1 if last else 1, now(), author, action)
            self._records[_key(change.number)] = change
        change.outcome, is_refused, writes = "unfinished", False, self._writes()
        try:
            yield change
            change.outcome = "done"
        except RescindError as error:
            is_refused = isinstance(error, REFUSALS) or self._writes() == writes
            raise
        finally:
            if is_refused:
                del self._records[_key(change.number)]
            else:
                change.details = msgspec.to_builtins(details, enc_hook=str)
                self._records[_key(change.number)] = change

    def _writes(self) -> int:
        return int(self._database.execute("SELECT total_changes()")[0][0])

    def _select(self, what: str, rest: str, *parameters: int) -> list[Any]:
        query = f"SELECT {what} FROM meta WHERE key BETWEEN ? AND ? {rest}"
        return self._database.execute(query, _key(0), _key(10**12 - 1), *parameters)


def _key(number: int) -> str:
    return f"{_PREFIX}{number:012}"
