"""How two coordinators of one fleet find each other, and agree on which of them stops.

A coordinator calls; one that is connected answers; the caller says that it gives way. Each note
is signed and sealed with the fleet's key. An answer names the caller's term, which is drawn at
random for each connection, so neither the broker nor an old packet can pass for a rival.
"""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from coordinator.store.folder import Store
from coordinator.store.records import now
from protocol.crypto import certificates
from protocol.errors import Rejected, WrongState
from protocol.parsing import unpack
from protocol.transport.broker import Access, Node
from protocol.transport.fair_queue import FairQueue
from protocol.transport.link import Outage
from protocol.transport.mqtt import Unreachable
from protocol.transport.session import Session
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.topics import COORDINATOR

MARK = b"rival?"  # begins a note, and no envelope
CALL_SECONDS = 0.1
NOTES_A_SECOND = 64

_LEAST_CALLS = 10
_PARTING_SECONDS = 1.0
_GUEST_LIFETIME = timedelta(days=1)

Kind = Literal["call", "answer", "giving way"]
Publish = Callable[[str, bytes], None]

log = logging.getLogger("rescind.rivals")


class Note(Struct, frozen=True):
    kind: Kind
    term: bytes
    place: str  # the sender's folder and machine
    inbox: str  # where the sender listens
    since: float | None = None  # when it connected as the coordinator
    to: bytes = b""  # a term


_NOTE = msgspec.msgpack.Decoder(Note)


class SplitBrainGuard:
    def __init__(self, store: Store) -> None:
        fleet, self._store = store.config.fleet, store
        self.found: Note | None = None  # the one that this coordinator has given way to
        founder = store.founder  # whom a copy from before a handover knows too
        self._codec = EnvelopeCodec(
            fleet.id, COORDINATOR, founder, {COORDINATOR: founder.public}.get
        )
        self._topics = fleet.topics
        self._shared = fleet.topics.route(COORDINATOR, COORDINATOR)
        place = os.fsencode(f"{store.folder.resolve()} on {socket.gethostname()}")
        self._own = Note("call", b"", place.decode(errors="replace"), self._shared)
        self._logged: set[bytes] = set()

    def require_none(self) -> None:
        if self.found:
            raise WrongState(
                f"another coordinator serves this fleet, from {self.found.place}; "
                f"to serve {self._store.folder} in its place, stop that one first"
            )

    def call(
        self,
        node: Node,
        own: Access,
        timeout: float,
        *,
        on_reached: Callable[[], None] = lambda: None,
        may_end: Callable[[], bool] = lambda: True,
    ) -> Outage | None:
        """Ask who serves, as a guest: the coordinator's own login would evict whoever does.

        Returns why the broker turned the guest away, if it did. One that is out of reach raises.
        """
        name = f"Caller-{secrets.token_hex(6)}"  # no device's name has a capital
        access, outbox, inbox = self._guest(name, own)
        self._own = replace(self._own, term=secrets.token_bytes(16), inbox=inbox, since=None)
        notes, client_id = FairQueue(NOTES_A_SECOND), f"{self._topics.fleet}-{name}"
        with closing(Session(node, client_id, inbox, notes.put)) as session:
            if not session.open(access, timeout) and (outage := session.outage):
                if outage.stage in ("DNS", "TCP"):
                    raise Unreachable(self._store.config.fleet.broker, outage)
                return outage
            on_reached()
            calls = 0  # counted, not timed: a process that was held up has not listened
            while not (self.found or session.outage or (calls >= _LEAST_CALLS and may_end())):
                session.publish(outbox, self._packet("call"))
                calls += 1
                time.sleep(CALL_SECONDS)
                while isinstance(packet := notes.take(0), bytes):
                    self.hear(packet, lambda _, reply: session.publish(outbox, reply))
            if self.found:
                let_drain(session)
            return session.outage

    def take_office(self) -> None:
        """From now on, calls are answered."""
        term = secrets.token_bytes(16)
        self._own = replace(self._own, term=term, inbox=self._shared, since=time.time())

    def call_in_office(self, publish: Publish) -> None:
        """For a broker that lets two in under one client id, as a cluster that was split may."""
        publish(self._shared, self._packet("call"))

    def hear(self, packet: bytes, publish: Publish) -> None:
        own = self._own
        try:
            note = unpack(self._codec.unwrap(packet.removeprefix(MARK))[1], _NOTE)
        except Rejected:
            return
        if self.found or note.term == own.term:
            return
        if note.kind == "call" and own.since is not None:
            publish(note.inbox, self._packet("answer", note.term))
        elif note.kind == "answer" and note.to == own.term and _rank(note) < _rank(own):
            publish(self._shared, self._packet("giving way", note.term))
            self.found = note
        elif note.kind == "giving way" and note.to == own.term and note.term not in self._logged:
            self._logged.add(note.term)
            log.error("a second coordinator of this fleet, from %s, has given way", note.place)

    def _packet(self, kind: Kind, to: bytes = b"") -> bytes:
        note = msgspec.msgpack.encode(replace(self._own, kind=kind, to=to))
        return MARK + self._codec.wrap(COORDINATOR, note)

    def _guest(self, name: str, own: Access) -> tuple[Access, str, str]:
        """Its login, and the topics that the ACL lets it write and read."""
        authority = self._store.credentials.authority
        if not (authority and own.certificate) or own.username:  # its name would be unknown
            return own, self._shared, self._shared
        key = certificates.new_key()
        certificate = authority.certify_member(
            name, certificates.public_half(key), now() + _GUEST_LIFETIME
        )
        access = replace(own, certificate=certificate, key=key)
        return access, self._topics.route(name, COORDINATOR), self._topics.inbox(name)


def let_drain(session: Session) -> None:
    """So that the last note leaves before the connection ends."""
    deadline = time.monotonic() + _PARTING_SECONDS
    while session.is_sending and time.monotonic() < deadline:
        time.sleep(0.01)


def _rank(note: Note) -> tuple[float, bytes]:
    """Both sides compare the same two values, so exactly one stays, whatever their clocks say."""
    return float("inf") if note.since is None else note.since, note.term
