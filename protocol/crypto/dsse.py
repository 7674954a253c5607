"""Dead Simple Signing Envelopes (DSSE 1.0) with Ed25519."""

from msgspec import Struct

from protocol.crypto.keys import Identity, key_id, verify
from protocol.errors import Rejected, VerificationError


class Signature(Struct, frozen=True):
    keyid: str
    sig: bytes


class Envelope(Struct, frozen=True, rename="camel"):
    payload_type: str
    payload: bytes
    signatures: list[Signature]

    def verified(self, key: bytes, payload_type: str) -> bytes:
        ours = [signature for signature in self.signatures if signature.keyid == key_id(key)]
        if not ours:
            raise VerificationError("it was not signed with this key")
        if self.payload_type != payload_type:
            raise VerificationError(f"its payload is not of type {payload_type}")
        try:
            verify(key, ours[0].sig, pre_authentication_encoding(payload_type, self.payload))
        except Rejected as error:
            raise VerificationError("its signature does not match its content") from error
        return self.payload


def sign(signer: Identity, payload_type: str, payload: bytes) -> Envelope:
    signature = signer.sign(pre_authentication_encoding(payload_type, payload))
    return Envelope(payload_type, payload, [Signature(key_id(signer.public.signing), signature)])


def pre_authentication_encoding(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
