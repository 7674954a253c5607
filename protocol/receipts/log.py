"""The coordinator's append-only log: its entries, and proofs that it holds them."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from protocol.crypto import dsse
from protocol.crypto.keys import Identity, sha256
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
        tree = Tree(log)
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
            verify_inclusion(
                item.entry.encode(), item.index, checkpoint.size, item.proof, checkpoint.root
            )
        return {item.entry.encode(): item.index for item in self.entries}


def leaf(entry: Entry) -> bytes:
    return msgspec.json.encode(entry)


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry)


def _node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right)


class Tree:
    """RFC 6962's Merkle tree, level by level. An unpaired node moves up unchanged."""

    def __init__(self, entries: Sequence[bytes]) -> None:
        self._levels = [[leaf_hash(entry) for entry in entries]]
        while len(level := self._levels[-1]) > 1:
            parents = list(map(_node_hash, level[::2], level[1::2]))
            self._levels.append(parents + level[2 * len(parents) :])

    @property
    def root(self) -> bytes:
        return self._levels[-1][0] if self._levels[0] else sha256(b"")

    def proof(self, index: int) -> list[bytes]:
        siblings = (((index >> height) ^ 1, level) for height, level in enumerate(self._levels))
        return [level[sibling] for sibling, level in siblings if sibling < len(level)]


def verify_inclusion(
    entry: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> None:
    if not 0 <= index < size:
        raise VerificationError(f"entry {index} lies outside a log of {size}")
    node, last, siblings = leaf_hash(entry), size - 1, list(proof)
    while last and siblings:
        if index % 2:
            node = _node_hash(siblings.pop(0), node)
        elif index < last:
            node = _node_hash(node, siblings.pop(0))
        index, last = index // 2, last // 2
    if last or siblings or node != root:
        raise VerificationError("a log entry is not included in the signed checkpoint")
