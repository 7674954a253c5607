"""Dead Simple Signing Envelopes (DSSE 1.0) with Ed25519."""

import base64
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct

from protocol.crypto.keys import Handovers, Identity, heir, key_id, verify
from protocol.errors import Rejected, VerificationError


class Signature(Struct, frozen=True, omit_defaults=True):
    sig: str
    keyid: str = ""  # a hint that nothing rests on
    handovers: Handovers = []  # other DSSE readers ignore them, and need the last key itself


class Envelope(Struct, frozen=True, rename="camel"):
    payload_type: str
    payload: str
    signatures: Annotated[list[Signature], Meta(max_length=16)]

    @property
    def content(self) -> bytes:
        return _decoded(self.payload)

    def verified(self, key: bytes, payload_type: str) -> bytes:
        """One good signature is enough, by `key` or by its heir."""
        if self.payload_type != payload_type:
            raise VerificationError(f"its payload is not of type {payload_type}")
        message, is_claimed = pre_authentication_encoding(payload_type, self.content), False
        for signature in self.signatures:
            with suppress(Rejected):
                signer = heir(key, signature.handovers)
                is_claimed |= signature.keyid == key_id(signer)
                verify(signer, _decoded(signature.sig), message)
                return self.content
        if is_claimed:
            raise VerificationError("its signature does not match its content")
        raise VerificationError("it was not signed with this key")


def sign(signer: Identity, payload_type: str, payload: bytes) -> Envelope:
    sig = signer.sign(pre_authentication_encoding(payload_type, payload))
    signature = Signature(encoded(sig), key_id(signer.public.signing), signer.handovers)
    return Envelope(payload_type, encoded(payload), [signature])


def pre_authentication_encoding(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decoded(text: str) -> bytes:
    """DSSE allows either alphabet."""
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError as error:
        raise Rejected("malformed", "it is not base64") from error
