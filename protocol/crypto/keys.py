"""Ed25519 signatures and HPKE sealing, both bound to a context."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Annotated

from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Meta, Struct

from protocol.errors import InvalidInput, Rejected

MOST_HANDOVERS = 100

Bytes32 = Annotated[bytes, Meta(min_length=32, max_length=32)]

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def framed(*fields: str | bytes) -> bytes:
    """Join fields, each behind its length, so that no two lists give the same bytes."""
    raw = [field.encode() if isinstance(field, str) else field for field in fields]
    return b"".join(len(field).to_bytes(4, "big") + field for field in raw)


class PublicKeys(Struct, frozen=True):
    signing: Bytes32
    sealing: Bytes32

    def seal(self, plain: bytes, context: bytes) -> bytes:
        try:
            return _SUITE.encrypt(plain, X25519PublicKey.from_public_bytes(self.sealing), context)
        except (ValueError, InvalidTag) as error:
            raise Rejected("malformed", "unusable sealing key") from error


class Handover(Struct, frozen=True):
    """New keys, under the signature of the key before them."""

    keys: PublicKeys
    signature: bytes


Handovers = Annotated[list[Handover], Meta(max_length=MOST_HANDOVERS)]


class Signed(Struct, frozen=True, omit_defaults=True):
    """A document whose signature stays checkable after it has left its envelope."""

    body: bytes
    signature: bytes
    handovers: Handovers = []  # from the signer's first key to the one that signed

    def verified(self, key: bytes, context: Sequence[str]) -> bytes:
        verify(key, self.signature, framed(*context, self.body))
        return self.body


class Identity:
    """A signing key and a sealing key, both derived from one secret."""

    def __init__(self, secret: bytes, predecessor: "Identity | None" = None) -> None:
        self.secret = secret
        self._signing = Ed25519PrivateKey.from_private_bytes(sha256(framed("rescind/sign", secret)))
        self._sealing = X25519PrivateKey.from_private_bytes(sha256(framed("rescind/seal", secret)))
        self.public = PublicKeys(
            signing=self._signing.public_key().public_bytes_raw(),
            sealing=self._sealing.public_key().public_bytes_raw(),
        )
        self.predecessor = predecessor
        self.handovers: list[Handover] = []
        if predecessor:
            signature = predecessor.sign(_handing_over(self.public))
            self.handovers = [*predecessor.handovers, Handover(self.public, signature)]

    @classmethod
    def generate(cls) -> "Identity":
        return cls(secrets.token_bytes(32))

    def sign(self, message: bytes) -> bytes:
        return self._signing.sign(message)

    def signed(self, body: bytes, context: Sequence[str]) -> Signed:
        return Signed(body, self.sign(framed(*context, body)), self.handovers)

    def unseal(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self._sealing, context)
        except (InvalidTag, ValueError) as error:
            raise Rejected("malformed", "cannot be unsealed") from error


def verify(key: bytes, signature: bytes, message: bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
    except (InvalidSignature, ValueError) as error:
        raise Rejected("bad signature") from error


def heir(key: bytes, handovers: Sequence[Handover]) -> bytes:
    """The last key that `key` has been handed over to. It may itself be one of the later ones."""
    named = [handover.keys.signing for handover in handovers]
    for handover in handovers[named.index(key) + 1 if key in named else 0 :]:
        verify(key, handover.signature, _handing_over(handover.keys))
        key = handover.keys.signing
    return key


def _handing_over(keys: PublicKeys) -> bytes:
    return framed("rescind/handover", keys.signing, keys.sealing)


def key_id(key: bytes) -> str:
    return sha256(key).hex()


def to_pem(key: bytes) -> bytes:
    return Ed25519PublicKey.from_public_bytes(key).public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def from_pem(pem: bytes) -> bytes:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InvalidInput("the key is not an Ed25519 public key; use the fleet's coordinator.pub")
    return key.public_bytes_raw()
