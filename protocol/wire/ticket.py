"""The file that lets one device join one fleet, once."""

from datetime import datetime

import msgspec
from msgspec import Struct

from protocol.crypto.keys import Bytes32, PublicKeys
from protocol.errors import InvalidInput, Rejected
from protocol.parsing import from_json
from protocol.transport.broker import Access
from protocol.wire.topics import Topics

FORMAT = 1


class Fleet(Struct, frozen=True):
    """How to reach a fleet's coordinator, and how to recognise it."""

    id: str
    broker: str
    topic_prefix: str
    coordinator: PublicKeys

    @property
    def topics(self) -> Topics:
        return Topics(self.topic_prefix, self.id)


class Ticket(Struct, frozen=True):
    format: int
    fleet: Fleet
    device: str
    token: Bytes32  # the secret of a one-time identity; the coordinator keeps its public keys
    expires: datetime
    access: Access = Access()

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes) -> "Ticket":
        try:
            ticket = from_json(data, cls)
        except Rejected as error:
            raise InvalidInput(
                f"that is not a ticket ({error}); use the file that `rescind enroll` wrote"
            ) from error
        if ticket.format > FORMAT:
            raise InvalidInput("the ticket comes from a newer Rescind; upgrade this device")
        return ticket
