"""The packet: a body sealed to its recipient and signed by its sender."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from protocol.crypto.keys import Identity, PublicKeys, framed, verify
from protocol.errors import Rejected
from protocol.parsing import unpack
from protocol.transport.link import MAX_PACKET

VERSION = 1

Directory = Callable[[str], PublicKeys | None]


class _Envelope(Struct, frozen=True, array_like=True):
    version: int
    sender: Annotated[str, Meta(max_length=80)]
    body: bytes
    signature: bytes


_DECODER = msgspec.msgpack.Decoder(_Envelope)


class Postbox:
    """Wraps and unwraps packets for one member of one fleet."""

    def __init__(self, fleet: str, name: str, identity: Identity, directory: Directory) -> None:
        self.fleet, self.name = fleet, name
        self._identity, self._directory = identity, directory

    def wrap(self, recipient: str, plain: bytes) -> bytes:
        context = self._context(self.name, recipient)
        body = self._keys(recipient).seal(plain, context)
        signature = self._identity.sign(context + framed(body))
        return msgspec.msgpack.encode(_Envelope(VERSION, self.name, body, signature))

    def unwrap(self, packet: bytes) -> tuple[str, bytes, bytes]:
        """The sender, the plain body and the signature, which is unique to this packet."""
        if len(packet) > MAX_PACKET:
            raise Rejected("oversized")
        envelope = unpack(packet, _DECODER)
        if envelope.version != VERSION:
            raise Rejected("malformed", f"envelope version {envelope.version}")
        context = self._context(envelope.sender, self.name)
        key = self._keys(envelope.sender).signing
        verify(key, envelope.signature, context + framed(envelope.body))
        return envelope.sender, self._identity.unseal(envelope.body, context), envelope.signature

    def _context(self, sender: str, recipient: str) -> bytes:
        return framed(f"rescind/envelope/{VERSION}", self.fleet, sender, recipient)

    def _keys(self, peer: str) -> PublicKeys:
        keys = self._directory(peer)
        if keys is None:
            raise Rejected("unknown sender")
        return keys
