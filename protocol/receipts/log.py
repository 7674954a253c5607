"""The coordinator's append-only log: its entries, and proofs that it holds them."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from protocol.crypto import dsse
from protocol.crypto.keys import Handovers, Identity, heir
from protocol.crypto.merkle import Tree, verify_inclusion
from protocol.errors import VerificationError
from protocol.model.manifest import Version
from protocol.parsing import from_json
from protocol.receipts.checkpoints import Checkpoint, Note, origin_of

_EARLIER_CHECKPOINT = "application/vnd.rescind.checkpoint+json"


class Solve(Struct, frozen=True):
    """All that a forest's weights follow from, besides its trees."""

    inputs: bytes  # the root of the tree of their listings
    ridge: float
    tilt: float
    most_rows: int  # that one device weighs
    classes: int  # any later ones have no weights
    excluded: tuple[int, ...]  # classes whose counts were not used


class _Entry(Struct, frozen=True, tag_field="type", omit_defaults=True):
    pass


class CanaryIssued(_Entry, frozen=True, tag="canary"):
    device: str  # a pseudonym, as everywhere in the log
    commitment: str


class ModelReleased(_Entry, frozen=True, tag="model"):
    version: Version
    digest: str
    parent: str | None
    solve: Solve | None = None


class RequestReceived(_Entry, frozen=True, tag="request"):
    commitment: str  # salted, so that only the receipt opens it


class ReceiptIssued(_Entry, frozen=True, tag="receipt"):
    statement: str


class BranchBegun(_Entry, frozen=True, tag="branch"):
    """The log was restored from a backup that ends here. What followed then is not in it."""

    epoch: int
    parent: int


Entry = CanaryIssued | ModelReleased | RequestReceived | ReceiptIssued | BranchBegun


class _EarlierCheckpoint(Struct, frozen=True):
    """As the receipts of releases before 0.3.0 have it."""

    fleet: str
    size: int
    root: bytes


class Inclusion(Struct, frozen=True):
    index: int
    entry: str  # the exact JSON text of the leaf
    proof: list[bytes]


class Excerpt(Struct, frozen=True, omit_defaults=True):
    checkpoint: str | dsse.Envelope
    entries: list[Inclusion]
    handovers: Handovers = []  # to the key that signed the checkpoint

    @classmethod
    def prove(
        cls,
        signer: Identity,
        origin: str,
        log: Sequence[bytes],
        indices: Iterable[int],
        cosignatures: Iterable[tuple[bytes, bytes]] = (),
    ) -> "Excerpt":
        tree = Tree(log)
        return cls(
            Checkpoint(origin, tree.size, tree.root).note(signer, cosignatures),
            [Inclusion(i, log[i].decode(), tree.proof(i)) for i in sorted(set(indices))],
            signer.handovers,
        )

    def verified(self, key: bytes, fleet: str) -> dict[bytes, int]:
        """The place in the log of each entry, by its bytes."""
        origin, size, root = self.head(key)
        if origin.rpartition("/")[0] != origin_of(fleet, 0).rpartition("/")[0]:
            raise VerificationError("the checkpoint belongs to another fleet")
        for item in self.entries:
            verify_inclusion(item.entry.encode(), item.index, size, item.proof, root)
        return {item.entry.encode(): item.index for item in self.entries}

    def head(self, key: bytes) -> Checkpoint:
        if isinstance(self.checkpoint, str):
            return Note(self.checkpoint).verified(heir(key, self.handovers))
        stated = from_json(self.checkpoint.verified(key, _EARLIER_CHECKPOINT), _EarlierCheckpoint)
        return Checkpoint(origin_of(stated.fleet, 0), stated.size, stated.root)


class Witnesses(Struct, frozen=True):
    """Cosigned checkpoints, each at a release. The coordinator vouches for whose keys they are."""

    keys: list[bytes]
    excerpts: list[Excerpt]

    def of(self, entries: Iterable[Entry], key: bytes, fleet: str) -> set[bytes]:
        """The keys that have cosigned a log with all of these entries."""
        needed, found = set(map(leaf, entries)), set[bytes]()
        for each in self.excerpts:
            if needed <= each.verified(key, fleet).keys() and isinstance(each.checkpoint, str):
                found |= Note(each.checkpoint).witnesses(self.keys)
        return found


def leaf(entry: Entry) -> bytes:
    return msgspec.json.encode(entry)
