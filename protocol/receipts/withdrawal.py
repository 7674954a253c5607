"""A device's signed request to be forgotten, which ends up in the receipt."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.crypto.keys import Identity, Signed
from protocol.parsing import from_json

_CONTEXT = "rescind/withdrawal"


class Withdrawal(Struct, frozen=True):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    scope: Literal["device", "rows"]
    rows: Annotated[int, Meta(ge=0, le=2**40)]

    def sign(self, device: Identity, fleet: str) -> Signed:
        return device.signed(msgspec.json.encode(self), (_CONTEXT, fleet))

    @classmethod
    def verify(cls, signed: Signed, key: bytes, fleet: str) -> "Withdrawal":
        return from_json(signed.verified(key, (_CONTEXT, fleet)), cls)
