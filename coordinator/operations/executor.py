"""Carry out a command: if the role allows it, only once, and into the change log."""

import hmac
import logging
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from msgspec import Struct

from coordinator.operations.command import Command, Context, Listing, Progress, Queued, Work
from coordinator.operations.refusals import Refused, require_fleet, require_role
from coordinator.operations.removal import ShowRequest
from coordinator.operations.training import ShowRun
from coordinator.service.amendments import mend_model_file
from coordinator.status import reports
from coordinator.status.reports import ModelReport, RequestReport, RunReport
from coordinator.store.changes import REFUSALS, Author, Change
from coordinator.store.folder import Store
from edge_sdk.common.storage.database import Records
from protocol.errors import WrongState

T = TypeVar("T")

_LOCKS = [threading.Lock() for _ in range(256)]  # so that a repeat waits for the first call

log = logging.getLogger("rescind.changes")


class Runner(ABC):
    """Whatever takes commands: the executor of a folder, or the client of a server."""

    largest_page: ClassVar[int]

    @abstractmethod
    def run(self, command: Command[T]) -> T: ...

    @abstractmethod
    def await_service(self) -> None:
        """Give it a moment to work."""

    def every(self, listing: type[Listing[T]]) -> list[T]:
        items: list[T] = []
        while True:
            page = self.run(listing(len(items), self.largest_page))
            items += page.items
            if not page.items or len(items) >= page.total:
                return items

    def complete(
        self, command: Queued[Work], wait: bool = True, on_progress: Progress[Work] = None
    ) -> Work:
        """Queue the work and, with `wait`, follow it to its end."""
        if not (wait and command.is_change):
            return self.run(command)
        latest = queued = self._queue(command)
        while latest.is_under_way:
            self.await_service()
            if on_progress:
                on_progress(latest)
            latest = self.run(command.follow(queued))
        return command.conclude(queued, latest)

    def _queue(self, command: Queued[Work]) -> Work:
        return self.run(command)


class _Sent(Struct, frozen=True):
    """A call that may come again."""

    change: int
    seal: str


class Executor(Runner):
    largest_page = sys.maxsize

    def __init__(self, context: Context) -> None:
        self.context, self._store = context, context.store
        self._sent = Records(self._store.database, "meta", _Sent)

    @classmethod
    def open(cls, folder: Path, author: Author, compute: str = "auto") -> "Executor":
        mend_model_file(store := Store(folder))
        return cls(Context(store, author, compute))

    def run(self, command: Command[T]) -> T:
        return self._run(command, None)

    def run_once(self, command: Command[T], secret: str, key: str = "") -> T:
        """Calls with one `key` are one change. Without, so are equal ones while it is under way.

        Both are stored under a hash that is keyed by the caller's `secret`, so that nobody with
        the folder can guess at an address that was erased.
        """

        def sealed(*parts: bytes) -> str:
            return hmac.new(secret.encode(), msgspec.msgpack.encode(parts), "sha256").hexdigest()

        if not command.is_change:
            return self.run(command)
        seal = sealed(command.spec.name.encode(), msgspec.msgpack.encode(command))
        name = f"sent/{sealed(key.encode()) if key else seal}"
        # A person who sends a form twice may have the first answer. A script has not.
        is_redone = command.spec.is_secret and self.context.author.by == "API"
        with _LOCKS[hash(name) % len(_LOCKS)]:
            earlier = self._earlier(name, seal)
            if earlier and not is_redone and (key or self._is_under_way(command, earlier)):
                return cast(T, self._outcome(earlier))
            return self._run(command, (name, seal))

    def await_service(self) -> None:
        self.context.await_service()

    def _queue(self, command: Queued[Work]) -> Work:
        return Executor(replace(self.context, will_wait=True)).run(command)

    def _run(self, command: Command[T], repeatable: tuple[str, str] | None) -> T:
        author = self.context.author
        require_role(author.name, author.role, command.spec.role)
        if author.groups:
            return self._run_confined(command, repeatable)
        return self._run_logged(command, repeatable)

    def _run_confined(self, command: Command[T], repeatable: tuple[str, str] | None) -> T:
        """It looks at a store without the other groups. What it changes or signs needs them all."""
        author, spec = self.context.author, command.spec
        require_fleet(author.name, is_for_groups=spec.for_groups)
        with self._shown() as shown:
            command = command.within(shown)
            if spec.role == "viewer" and not spec.download:
                return command.run(replace(self.context, store=shown))
        result = self._run_logged(command, repeatable)
        with self._shown() as shown:
            return cast(T, _as_shown(result, shown))

    @contextmanager
    def _shown(self) -> Iterator[Store]:
        store = Store(self._store.folder)
        with closing(store.database):
            yield store.confined_to(self.context.author.groups)

    def _run_logged(self, command: Command[T], repeatable: tuple[str, str] | None) -> T:
        author = self.context.author
        if not command.is_change:
            return command.run(self.context)
        with self._store.changes.entry(author, command.spec.name, command.details()) as change:
            if repeatable:
                self._sent[repeatable[0]] = _Sent(change.number, repeatable[1])
            try:
                result = command.run(self.context)
            except REFUSALS:  # so that it may be mended, and sent again
                if repeatable:
                    del self._sent[repeatable[0]]
                raise
            _note(change, result)
        if author.is_remote:
            log.info("%s (%s) did %s: %s", author.name, author.by, change.action, change.in_words())
        return result

    def _earlier(self, name: str, seal: str) -> Change | None:
        if (sent := self._sent.get(name)) is None:
            return None
        if sent.seal != seal:
            raise Refused(
                HTTPStatus.UNPROCESSABLE_ENTITY,
                f"this key was used for something else, in change {sent.change}; use a new one",
            )
        return self._store.changes.get(sent.change)

    def _is_under_way(self, command: Command[Any], change: Change) -> bool:
        has_work = isinstance(command, Queued) and bool(change.request or change.run)
        return has_work and self._outcome(change).is_under_way

    def _outcome(self, change: Change) -> RequestReport | RunReport:
        """No answer is stored, since it may hold a ticket, or something that is to be erased."""
        if change.request:
            return self.run(ShowRequest(change.request))
        if change.run:
            return self.run(ShowRun(change.run))
        if change.outcome == "done":
            raise WrongState(f"this was done already, as change {change.number}")
        raise WrongState(
            f"this was begun as change {change.number}, and cut short; "
            "see whether it took effect before you send it with a new key"
        )


def _as_shown(result: object, shown: Store) -> object:
    if isinstance(result, ModelReport):
        return reports.model(shown.release)
    if not isinstance(result, RequestReport):
        return result
    if stored := shown.requests.get(result.number):
        return reports.request(shown, stored)
    return msgspec.structs.replace(result, number=0, warnings=[])  # a dry run


def _note(change: Change, result: object) -> None:
    match result:
        case RequestReport():
            change.request = result.number
        case RunReport():
            change.run = result.number
        case ModelReport():
            change.model = result.version
