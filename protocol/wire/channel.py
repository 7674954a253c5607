"""Authentic, typed messages of any size over an untrusted link."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from protocol.errors import Rejected
from protocol.parsing import unpack
from protocol.transport.link import GONE, Connected, Link
from protocol.wire.chunks import CHUNK_SIZE, Inbox, Outbox
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.messages import Chunk, Message, Want
from protocol.wire.topics import Topics

MAX_MESSAGE = 256 * 2**20
_REMEMBERED_PACKETS = 8192

_PACKET = msgspec.msgpack.Decoder(Message | Chunk | Want)
_BLOB = msgspec.msgpack.Decoder(Message)

log = logging.getLogger("rescind.channel")


class Received(NamedTuple):
    sender: str
    message: Message


class Gone(NamedTuple):
    """The broker says that a device's connection has ended. Nothing vouches for that."""

    name: str


class Channel:
    def __init__(
        self, link: Link, topics: Topics, codec: EnvelopeCodec, max_message: int = MAX_MESSAGE
    ) -> None:
        self.link = link
        self.drops: Counter[str] = Counter()
        self.bytes_moved = 0
        self._topics, self.codec = topics, codec
        self._max_message = max_message
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._next_upkeep = self._next_expiry = 0.0
        self.forget_transfers()

    def send(self, recipient: str, message: Message) -> None:
        plain = msgspec.msgpack.encode(message)
        if len(plain) <= CHUNK_SIZE:
            self._publish(recipient, plain)
        else:
            self._send_chunks(recipient, self._outbox.split(recipient, plain, self.link.now()))

    def receive(self, timeout: float) -> Received | Connected | Gone | None:
        """Handle at most one packet. None means that no whole message came of it."""
        self._upkeep()
        event = self.link.receive(timeout)
        if not isinstance(event, bytes):
            return event
        if event.startswith(GONE):
            return Gone(event.removeprefix(GONE).decode(errors="replace"))
        try:
            return self._open(event)
        except Rejected as rejection:
            self.drop(rejection)
            return None

    def drop(self, rejection: Rejected) -> None:
        self.drops[rejection.reason] += 1
        log.debug("dropped a message: %s", rejection)

    def forget_transfers(self) -> None:
        self._outbox, self._inbox = Outbox(), Inbox(self._max_message)

    def limit_messages(self, size: int) -> None:
        self._max_message = self._inbox.max_size = size

    def _open(self, packet: bytes) -> Received | None:
        sender, plain, signature = self.codec.unwrap(packet)
        if signature in self._seen:
            raise Rejected("replayed")
        self._seen[signature] = None
        if len(self._seen) > _REMEMBERED_PACKETS:
            self._seen.popitem(last=False)
        self.bytes_moved += len(packet)

        message = unpack(plain, _PACKET)
        if isinstance(message, Want):
            self._send_chunks(sender, self._outbox.resend(sender, message))
            return None
        if isinstance(message, Chunk):
            blob = self._inbox.add(sender, message, self.link.now())
            return None if blob is None else Received(sender, unpack(blob, _BLOB))
        return Received(sender, message)

    def _upkeep(self) -> None:
        now = self.link.now()
        if now >= self._next_expiry:
            self._next_expiry = now + 30
            self._outbox.expire(now)
        if now >= self._next_upkeep:
            self._next_upkeep = now + 0.5
            for peer, want in self._inbox.overdue(now):
                self._publish(peer, msgspec.msgpack.encode(want))

    def _send_chunks(self, recipient: str, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._publish(recipient, msgspec.msgpack.encode(chunk))

    def _publish(self, recipient: str, plain: bytes) -> None:
        try:
            packet = self.codec.wrap(recipient, plain)
        except Rejected as rejection:  # revoked meanwhile, or its keys are unusable
            self.drop(rejection)
            return
        self.bytes_moved += len(packet)
        self.link.publish(self._topics.route(self.codec.name, recipient), packet)


class Backoff:
    """When to try again: after `first` seconds, then twice as long each time, up to `longest`."""

    def __init__(self, now: float, first: float, longest: float) -> None:
        self._wait, self._longest = first, longest
        self._next = now + first

    def due(self, now: float) -> bool:
        if now < self._next:
            return False
        self._wait = min(2 * self._wait, self._longest)
        self._next = now + self._wait
        return True
