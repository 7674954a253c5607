"""The file that lets one device join one fleet, once."""

from datetime import datetime

import msgspec
from msgspec import Struct

from protocol.crypto.keys import Bytes32, Handovers, PublicKeys, sha256
from protocol.errors import InvalidInput, Rejected
from protocol.parsing import from_json
from protocol.transport.broker import Access
from protocol.wire.topics import Topics

FORMAT = 2  # 2 added handovers


class Fleet(Struct, frozen=True, omit_defaults=True):
    """How to reach a fleet's coordinator, and how to recognise it."""

    id: str
    broker: str
    topic_prefix: str
    coordinator: PublicKeys  # its first keys, from which all that it signs is verified
    handovers: Handovers = []

    @property
    def present_keys(self) -> PublicKeys:
        return self.handovers[-1].keys if self.handovers else self.coordinator

    @property
    def topics(self) -> Topics:
        return Topics(self.topic_prefix, self.id)


def broker_digest(broker: str) -> bytes:
    return sha256(broker.encode())[:8]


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
