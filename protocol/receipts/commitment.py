"""Commit, then reveal: a withdrawing device binds itself to each round's gradient in a chain."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from protocol.crypto.keys import Bytes32, Identity, framed, sha256, verify
from protocol.errors import Rejected
from protocol.model.tensors import Tensor


class Commitment(Struct, frozen=True):
    round: int
    digest: Bytes32
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


class Opening(Struct, frozen=True):
    nonce: Bytes32
    gradient: Tensor


@dataclass(frozen=True)
class Turn:
    """One round of one withdrawal. `previous` is the digest of the round before, or empty."""

    fleet: str
    withdrawal: str
    round: int
    previous: bytes

    def commit(self, device: Identity, weights: Tensor, opening: Opening) -> Commitment:
        digest = self._digest(weights, opening)
        return Commitment(self.round, digest, device.sign(self._framed("commitment", digest)))

    def check(self, commitment: Commitment, key: bytes) -> None:
        if commitment.round != self.round:
            raise Rejected(
                "stale", f"it committed to round {commitment.round} in round {self.round}"
            )
        verify(key, commitment.signature, self._framed("commitment", commitment.digest))

    def check_opening(self, commitment: Commitment, weights: Tensor, opening: Opening) -> None:
        if self._digest(weights, opening) != commitment.digest:
            raise Rejected("malformed", "what it revealed is not what it committed to")

    def _digest(self, weights: Tensor, opening: Opening) -> bytes:
        gradient = opening.gradient
        return sha256(
            self._framed(
                "opening", sha256(weights.data), opening.nonce, gradient.codec, gradient.data
            )
        )

    def _framed(self, purpose: str, *fields: str | bytes) -> bytes:
        return framed(
            f"rescind/{purpose}",
            self.fleet,
            self.withdrawal,
            str(self.round),
            self.previous,
            *fields,
        )
