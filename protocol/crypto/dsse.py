"""Dead Simple Signing Envelopes (DSSE 1.0) with Ed25519."""

from contextlib import suppress

from msgspec import Struct

from protocol.crypto.keys import Handovers, Identity, heir, key_id, verify
from protocol.errors import Rejected, VerificationError


class Signature(Struct, frozen=True, omit_defaults=True):
    keyid: str
    sig: bytes
    handovers: Handovers = []  # other DSSE readers ignore them, and need the last key itself

    def key(self, first: bytes) -> bytes | None:
        """That made it, if that is `first` or its heir."""
        with suppress(Rejected):
            if key_id(key := heir(first, self.handovers)) == self.keyid:
                return key
        return None


class Envelope(Struct, frozen=True, rename="camel"):
    payload_type: str
    payload: bytes
    signatures: list[Signature]

    def verified(self, key: bytes, payload_type: str) -> bytes:
        ours = ((signer, each.sig) for each in self.signatures if (signer := each.key(key)))
        if not (signed := next(ours, None)):
            raise VerificationError("it was not signed with this key")
        if self.payload_type != payload_type:
            raise VerificationError(f"its payload is not of type {payload_type}")
        try:
            verify(*signed, pre_authentication_encoding(payload_type, self.payload))
        except Rejected as error:
            raise VerificationError("its signature does not match its content") from error
        return self.payload


def sign(signer: Identity, payload_type: str, payload: bytes) -> Envelope:
    sig = signer.sign(pre_authentication_encoding(payload_type, payload))
    signature = Signature(key_id(signer.public.signing), sig, signer.handovers)
    return Envelope(payload_type, payload, [signature])


def pre_authentication_encoding(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
