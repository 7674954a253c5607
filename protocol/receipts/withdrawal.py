"""What a device signs: its request to be forgotten, and its word on what it has deleted."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.crypto import dsse
from protocol.crypto.keys import Identity, Signed
from protocol.errors import Rejected, VerificationError
from protocol.model.manifest import Version
from protocol.parsing import from_json
from protocol.receipts.selector import MOST_REFERENCE, Found, Selector
from protocol.receipts.statement import Removal

PAYLOAD_TYPE = "application/vnd.rescind.wipes+json"
_WIPE = "rescind/wipe"
_CONTEXT = "rescind/withdrawal"


class Withdrawal(Struct, frozen=True, omit_defaults=True):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    scope: Literal["device", "rows"]
    rows: Annotated[int, Meta(ge=0, le=2**40)]
    reference: Annotated[str, Meta(max_length=MOST_REFERENCE)] = ""
    selector: Selector | None = None  # by which the rows were found
    unsearched: Annotated[int, Meta(ge=0, le=2**40)] = 0
    remembered: Annotated[int, Meta(ge=0, le=2**40)] = 0

    @property
    def found(self) -> Found:
        return Found(self.rows, self.unsearched, self.remembered)

    def sign(self, device: Identity, fleet: str) -> Signed:
        return device.signed(msgspec.json.encode(self), (_CONTEXT, fleet))

    @classmethod
    def verify(cls, signed: Signed, key: bytes, fleet: str) -> "Withdrawal":
        return from_json(signed.verified(key, (_CONTEXT, fleet)), cls)


class Wipe(Struct, frozen=True, omit_defaults=True):
    """All that a device has deleted so far. It signs this only once the deletions are on disk."""

    model: Version | None = None  # it holds no other, and no row of a class that this one masks
    withdrawals: list[str] = []  # whose rows are gone
    removed: bool = False  # it holds no row and no model
    erasures: dict[str, Found] = {}  # the orders that it has carried out, by their selectors' ids

    def sign(self, device: Identity, fleet: str) -> Signed:
        return device.signed(msgspec.json.encode(self), (_WIPE, fleet))

    @classmethod
    def verify(cls, signed: Signed, key: bytes, fleet: str) -> "Wipe":
        return from_json(signed.verified(key, (_WIPE, fleet)), cls)

    def has_erased(self, order: Selector) -> bool:
        return self.removed or order.id in self.erasures

    def holds_nothing_before(self, version: Version) -> bool:
        return self.removed or (self.model is not None and self.model >= version)


class Confirmation(Struct, frozen=True):
    key: bytes
    wipe: Signed


class Confirmations(Struct, frozen=True):
    """How the wipes of one removal stand. The coordinator vouches for whose keys they are."""

    request: str  # its commitment
    devices: dict[str, list[Confirmation]]  # by pseudonym, one for each time that it joined
    outstanding: list[str]

    def sign(self, coordinator: Identity) -> bytes:
        return msgspec.json.encode(dsse.sign(coordinator, PAYLOAD_TYPE, msgspec.json.encode(self)))


def acknowledgement(signed: Signed) -> bytes:
    return signed.signature[:8]


def withdrawal_id(signed: Signed) -> str:
    """Of a withdrawal whose origin is known already."""
    return from_json(signed.body, Withdrawal).id


def confirms(wipes: Mapping[bytes, Wipe], device: str, removal: Removal) -> bool:
    """Whether a device has deleted all that `removal` asks of it.

    A re-imaged device has had several keys, and each speaks only for its own disk.
    """
    request, consent = removal.request, removal.request.consent
    if not all(wipe.holds_nothing_before(removal.first_clean_model) for wipe in wipes.values()):
        return False
    if (order := request.order) and request.orders(device):
        return bool(wipes) and all(wipe.has_erased(order) for wipe in wipes.values())
    if not request.of_devices or device not in request.subjects:
        return bool(wipes)
    if consent and consent.key not in wipes:
        return False
    if consent and request.scope == "rows":
        asker = wipes[consent.key]
        return asker.removed or withdrawal_id(consent.withdrawal) in asker.withdrawals
    return bool(wipes) and (request.scope == "rows" or all(w.removed for w in wipes.values()))


def outstanding(data: bytes, key: bytes, removal: Removal) -> list[str]:
    """Who has yet to sign for a wipe, by a bundle's confirmations. Raises unless they hold."""
    try:
        stated = from_json(
            from_json(data, dsse.Envelope).verified(key, PAYLOAD_TYPE), Confirmations
        )
        if stated.request != removal.request.commitment():
            raise VerificationError("they belong to another request")
        for device, signed in stated.devices.items():
            wipes = {each.key: Wipe.verify(each.wipe, each.key, removal.fleet) for each in signed}
            if not confirms(wipes, device, removal):
                raise VerificationError(f"what {device} signed does not cover this removal")
    except (Rejected, VerificationError) as error:
        raise VerificationError(f"the confirmations of wipes do not hold: {error}") from error
    return sorted({*removal.unconfirmed} - stated.devices.keys() | {*stated.outstanding})
