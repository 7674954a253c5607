"""Who is shut out, in a signed file beside the receipts, so that no restore lets them in again."""

import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from coordinator.store.folder import Store
from coordinator.store.records import Member
from edge_sdk.common.storage.database import Records
from edge_sdk.common.storage.files import read_bounded, write_atomically
from protocol.crypto import dsse
from protocol.crypto.keys import key_id
from protocol.errors import Rejected, VerificationError
from protocol.parsing import from_json

FILE = "bans.signed"
_PAYLOAD_TYPE, _SERIAL = "application/vnd.rescind.bans+json", "bans serial"
_MOST_BYTES = 2**26


class Bans(Struct, frozen=True):
    """Devices are named by their pseudonyms."""

    serial: int
    revoked: set[str]
    paused: set[str]
    tickets: dict[str, str]  # of each device, the latest; its earlier keys are shut out
    tokens: set[str]  # the fingerprints of all that are valid

    def shuts_out(self, member: Member) -> bool:
        ticket = _ticket(member)
        return (
            member.pseudonym in self.revoked or self.tickets.get(member.pseudonym, ticket) != ticket
        )


def record(store: Store) -> None:
    """After each change to any of it. The serial is from the clock, so it outlasts a restore."""
    with store.database.transaction():
        members, serials = store.members.values(), Records(store.database, "meta", int)
        serials[_SERIAL] = serial = max(int(time.time()), (serials.get(_SERIAL) or 0) + 1)
        bans = Bans(
            serial,
            {member.pseudonym for member in members if member.revoked},
            {member.pseudonym for member in members if member.paused},
            {member.pseudonym: _ticket(member) for member in members},
            store.tokens.fingerprints(),
        )
        signed = dsse.sign(store.identity, _PAYLOAD_TYPE, msgspec.json.encode(bans))
        (folder := store.folder / "receipts").mkdir(exist_ok=True)
        write_atomically(folder / FILE, msgspec.json.encode(signed))


def latest(store: Store, receipts: Iterable[Path]) -> Bans | None:
    """From beside these receipts, unless it is older than the store."""
    files = {(path if path.is_dir() else path.parent) / FILE for path in receipts}
    found = [_read(file, store.key) for file in files if file.exists()]
    least = Records(store.database, "meta", int).get(_SERIAL) or 0
    return max(
        (each for each in found if each.serial >= least), key=lambda b: b.serial, default=None
    )


def _read(file: Path, key: bytes) -> Bans:
    try:
        envelope = from_json(read_bounded(file, _MOST_BYTES), dsse.Envelope)
        return from_json(envelope.verified(key, _PAYLOAD_TYPE), Bans)
    except (Rejected, VerificationError) as error:
        raise VerificationError(f"{file} is not of this fleet: {error}") from error


def _ticket(member: Member) -> str:
    return key_id(member.invitation.keys.signing)
