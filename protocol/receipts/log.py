"""The coordinator's append-only log: its entries, and proofs that it holds them."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from protocol.crypto import dsse, merkle
from protocol.crypto.keys import Identity
from protocol.errors import VerificationError
from protocol.model.manifest import Version
from protocol.parsing import from_json

CHECKPOINT_TYPE = "application/vnd.rescind.checkpoint+json"


class _Entry(Struct, frozen=True, tag_field="type"):
    pass


class CanaryIssued(_Entry, frozen=True, tag="canary"):
    device: str  # a pseudonym, as everywhere in the log
    commitment: str


class ModelReleased(_Entry, frozen=True, tag="model"):
    version: Version
    digest: str
    parent: str | None


class RequestReceived(_Entry, frozen=True, tag="request"):
    commitment: str  # salted, so that only the receipt opens it


class ReceiptIssued(_Entry, frozen=True, tag="receipt"):
    statement: str


Entry = CanaryIssued | ModelReleased | RequestReceived | ReceiptIssued


class Checkpoint(Struct, frozen=True):
    fleet: str
    size: int
    root: bytes


class Inclusion(Struct, frozen=True):
    index: int
    entry: str  # the exact JSON text of the leaf
    proof: list[bytes]


class Excerpt(Struct, frozen=True):
    checkpoint: dsse.Envelope
    entries: list[Inclusion]

    @classmethod
    def prove(
        cls, signer: Identity, fleet: str, log: Sequence[bytes], indices: Iterable[int]
    ) -> "Excerpt":
        tree = merkle.Tree(log)
        checkpoint = msgspec.json.encode(Checkpoint(fleet, len(log), tree.root))
        return cls(
            dsse.sign(signer, CHECKPOINT_TYPE, checkpoint),
            [Inclusion(i, log[i].decode(), tree.proof(i)) for i in sorted(set(indices))],
        )

    def verified(self, key: bytes, fleet: str) -> dict[bytes, int]:
        """The place in the log of each entry, by its bytes."""
        checkpoint = from_json(self.checkpoint.verified(key, CHECKPOINT_TYPE), Checkpoint)
        if checkpoint.fleet != fleet:
            raise VerificationError("the checkpoint belongs to another fleet")
        for item in self.entries:
            merkle.verify_inclusion(
                item.entry.encode(), item.index, checkpoint.size, item.proof, checkpoint.root
            )
        return {item.entry.encode(): item.index for item in self.entries}


def leaf(entry: Entry) -> bytes:
    return msgspec.json.encode(entry)
