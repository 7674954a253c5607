"""The packet: a body sealed to its recipient and signed by its sender."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from protocol.crypto.keys import Handover, Handovers, Identity, PublicKeys, framed, heir, verify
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
    handovers: msgspec.Raw = msgspec.Raw()  # for a recipient that may know only an earlier key


_DECODER = msgspec.msgpack.Decoder(_Envelope)
_HANDOVERS = msgspec.msgpack.Decoder(Handovers)


class EnvelopeCodec:
    """Wraps and unwraps packets for one member of one fleet.

    With `on_handover`, a sender may show that it has new keys, which the directory must then give.
    """

    def __init__(
        self,
        fleet: str,
        name: str,
        identity: Identity,
        directory: Directory,
        on_handover: Callable[[list[Handover]], None] | None = None,
    ) -> None:
        self.fleet, self.name, self.identity = fleet, name, identity
        self._directory, self._on_handover = directory, on_handover
        self._sealed_to: dict[str, Identity] = {}  # by each peer, in its last packet

    def wrap(self, recipient: str, plain: bytes) -> bytes:
        context, identity = self._context(self.name, recipient), self.identity
        body = self._keys(recipient).seal(plain, context)
        fields = VERSION, self.name, body, identity.sign(context + framed(body))
        if identity.handovers and self._sealed_to.get(recipient) is not identity:
            packet = msgspec.msgpack.encode((*fields, identity.handovers))
            if len(packet) <= MAX_PACKET:  # else the next small one tells
                return packet
        return msgspec.msgpack.encode(fields)

    def unwrap(self, packet: bytes) -> tuple[str, bytes, bytes]:
        """The sender, the plain body and the signature, which is unique to this packet."""
        if len(packet) > MAX_PACKET:
            raise Rejected("oversized")
        envelope = unpack(packet, _DECODER)
        if envelope.version != VERSION:
            raise Rejected("malformed", f"envelope version {envelope.version}")
        sender, context = envelope.sender, self._context(envelope.sender, self.name)
        known, handovers = self._keys(sender).signing, []
        if self._on_handover and len(envelope.handovers):
            handovers = unpack(envelope.handovers, _HANDOVERS)
        verify(key := heir(known, handovers), envelope.signature, context + framed(envelope.body))
        if key != known and self._on_handover:
            self._on_handover(handovers)
        return sender, self._unseal(sender, envelope.body, context), envelope.signature

    def _unseal(self, sender: str, body: bytes, context: bytes) -> bytes:
        identity = self.identity
        while True:
            try:
                plain = identity.unseal(body, context)
            except Rejected:
                if identity.predecessor is None:
                    raise
                identity = identity.predecessor
            else:
                self._sealed_to[sender] = identity
                return plain

    def _context(self, sender: str, recipient: str) -> bytes:
        return framed(f"rescind/envelope/{VERSION}", self.fleet, sender, recipient)

    def _keys(self, peer: str) -> PublicKeys:
        keys = self._directory(peer)
        if keys is None:
            raise Rejected("unknown sender")
        return keys
