"""Carry out an operation for a caller: once, however often it is sent, and into the change log."""

import hmac
import inspect
import logging
import threading
from collections import OrderedDict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from coordinator.access.changes import REFUSALS, Author, Change, ChangeLog
from coordinator.http.bodies import Body
from coordinator.http.desk import Desk
from coordinator.http.operations import Operation
from coordinator.http.refusals import Refused
from coordinator.http.uploads import Upload
from edge_sdk.common.storage.database import Records
from protocol.errors import WrongState

log = logging.getLogger("rescind.changes")


@dataclass(frozen=True)
class Caller:
    author: Author
    secret: str = field(repr=False)  # its token or its session's, which the folder never holds

    def seal(self, *parts: bytes) -> str:
        """Unlike a hash, it lets nobody with the folder guess at an address that was erased."""
        return hmac.new(self.secret.encode(), msgspec.msgpack.encode(parts), "sha256").hexdigest()


class _Sent(Struct, frozen=True):
    change: int
    seal: str


class Clerk:
    """Each call opens the folder anew, and so sees a key or a broker that has changed."""

    def __init__(self, folder: Path, compute: str) -> None:
        self.folder, self._compute = folder, compute
        self._locks = [threading.Lock() for _ in range(256)]

    def open(self, role: str) -> closing[Desk]:
        desk = Desk(self.folder, compute=self._compute)
        desk.take_role(role)
        return closing(desk)

    def perform(self, caller: Caller, operation: Operation, body: Body, key: str = "") -> Any:
        """Calls with one `key` are one change. Without, so are equal ones while it is under way."""
        with self.open(operation.role) as desk:
            desk.act_for(caller.author.role)
            if not operation.is_change(msgspec.structs.asdict(body)):
                return _call(desk, operation, body)
            seal = caller.seal(operation.name.encode(), msgspec.msgpack.encode(body))
            name = f"sent/{caller.seal(key.encode()) if key else seal}"
            with self._locks[hash(name) % len(self._locks)]:
                # A person who sends a form twice may have the first answer. A script has not.
                is_redone = operation.redoes and caller.author.by == "API"
                if (earlier := _earlier(desk, name, seal)) and not is_redone:
                    if key:
                        return _outcome(desk, earlier)
                    if operation.queues_work and _is_under_way(desk, earlier):
                        return _outcome(desk, earlier)
                return _change(desk, caller.author, operation, body, name, seal)


def _change(
    desk: Desk, author: Author, operation: Operation, body: Body, name: str, seal: str
) -> Any:
    database, details = desk.store.database, operation.details(msgspec.structs.asdict(body))
    sent = Records(database, "meta", _Sent)
    with ChangeLog(database).entry(author, operation.name, details) as change:
        sent[name] = _Sent(change.number, seal)
        try:
            change.note(result := _call(desk, operation, body))
        except REFUSALS:  # so it may be mended, and sent again
            del sent[name]
            raise
    log.info("%s (%s) did %s: %s", author.name, author.by, change.action, change.in_words())
    return result


def _earlier(desk: Desk, name: str, seal: str) -> Change | None:
    if (sent := Records(desk.store.database, "meta", _Sent).get(name)) is None:
        return None
    if sent.seal != seal:
        raise Refused(
            HTTPStatus.UNPROCESSABLE_ENTITY,
            f"this key was used for something else, in change {sent.change}; use a new one",
        )
    return ChangeLog(desk.store.database).get(sent.change)


def _is_under_way(desk: Desk, change: Change) -> bool:
    if change.request:
        return not desk.store.request(change.request).ended
    return change.run is not None and not desk.store.runs[change.run].ended


def _outcome(desk: Desk, change: Change) -> Any:
    """No answer is stored, since it may hold a ticket, or something that is to be erased."""
    if change.request:
        return desk.request(change.request)
    if change.run:
        return desk.run(change.run)
    if change.outcome == "done":
        raise WrongState(f"this was done already, as change {change.number}")
    raise WrongState(
        f"this was begun as change {change.number}, and cut short; "
        "see whether it took effect before you send it with a new key"
    )


def _call(desk: Desk, operation: Operation, body: Body) -> Any:
    method = getattr(desk, operation.via or operation.name)
    with ExitStack() as files:

        def local(value: object) -> object:
            if isinstance(value, list):
                return list(map(local, value))
            return files.enter_context(value.as_file()) if isinstance(value, Upload) else value

        arguments = OrderedDict((k, local(v)) for k, v in msgspec.structs.asdict(body).items())
        if operation.queues_work:
            arguments["wait"] = False
        bound = inspect.BoundArguments(inspect.signature(method), arguments)
        return method(*bound.args, **bound.kwargs)
