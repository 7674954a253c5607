"""What a forest is solved from: the counts that each device has signed for, and their list.

A device commits to its counts in parts that can leave separately. Each class has two: its cells
within the fixed trees, and those that touch a tree which the coordinator has grown. A commitment
is salted, and the salt goes with the counts, so it says nothing once they are removed.
"""

import hashlib
import hmac
from collections import defaultdict
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from protocol.arrays import Ints
from protocol.crypto.keys import Bytes32, Identity, Signed, framed, sha256
from protocol.errors import Rejected
from protocol.model.encoder import Encoder
from protocol.model.manifest import Classes
from protocol.model.statistics import PackedStatistics, Statistics
from protocol.parsing import unpack

OWN_ROWS = "coordinator"  # in place of a pseudonym
_CONTEXT = "rescind/input"
_CELL = np.dtype([("first", "<u2"), ("second", "<u2"), ("count", "<u4")])
_Salt = Annotated[bytes, Meta(max_length=16)]


class Statement(Struct, frozen=True):
    device: str  # its pseudonym
    serial: int  # of the task that it answers
    parts: list[tuple[Bytes32, Bytes32]]  # by class
    deletions: list[bytes]  # the withdrawals and erasures that it had carried out


class SignedInput(Struct, frozen=True):
    key: Bytes32
    statement: Signed
    salts: list[tuple[_Salt, _Salt]]  # like its parts; empty for one that has left

    @property
    def digest(self) -> bytes:
        return sha256(self.key + self.statement.body)

    @property
    def stated(self) -> Statement:
        return unpack(self.statement.body, _STATEMENTS)

    def verified(
        self, fleet: str, statistics: Statistics, encoder: Encoder, classes: Classes
    ) -> Statement:
        """Raises unless these are just the counts that were signed for, less what has left."""
        self.statement.verified(self.key, (_CONTEXT, fleet))
        stated, hasher = self.stated, Hasher.of(statistics, encoder)
        kept = [label for label in classes.live if label < len(stated.parts)]
        if len(self.salts) != len(stated.parts) or not hasher.labels <= set(kept):
            raise Rejected("bad signature", "it has counts of a class that it did not sign for")
        for label in kept:
            for block, digest in enumerate(hasher.digests(label, classes.names[label])):
                if sha256(framed(self.salts[label][block], digest)) != stated.parts[label][block]:
                    raise Rejected("bad signature", "its counts are not those that it signed for")
        return stated


class Listing(Struct, frozen=True, array_like=True, gc=False):
    """What one release says of one device. Every device that has joined has one."""

    device: str
    key: bytes = b""  # its present one
    asked: int = 0  # the serial of the latest task in which it was asked to count
    serial: int = 0  # of the one that its input answers
    digest: bytes = b""  # of its input, unless the model has none of it
    is_inherited: bool = False  # its input is from before it was re-imaged, under another key

    @property
    def leaf(self) -> bytes:
        return msgspec.msgpack.encode(self)


class Input(Struct, frozen=True):
    """As an auditor gets it."""

    counts: PackedStatistics
    signed: SignedInput | None = None  # unless it is the coordinator's own
    salt: bytes = b""  # of the coordinator's own
    wipe: Signed | None = None  # its word on an erasure that came after these counts


class Inputs(Struct, frozen=True):
    listings: list[Listing]
    inputs: dict[str, Input]


class Hasher:
    """Takes cells in their order, a few at a time."""

    def __init__(self, encoder: Encoder) -> None:
        if (forest := encoder.forest) is None:
            raise Rejected("malformed", "only a forest has counts")
        self._width, self._fixed = encoder.leaves, len(forest.partitions) * forest.leaves
        fixed = encoder.schema.numeric, encoder.schema.categorical, forest.leaves, forest.partitions
        blocks = [fixed, encoder] if forest.trees else [fixed]
        self._trees = [sha256(msgspec.msgpack.encode(each)) for each in blocks]
        self._hashes = defaultdict[tuple[int, int], "hashlib._Hash"](hashlib.sha256)

    @classmethod
    def of(cls, statistics: Statistics, encoder: Encoder) -> "Hasher":
        (hasher := cls(encoder)).update(statistics.cells, statistics.counts)
        return hasher

    @property
    def labels(self) -> set[int]:
        return {label for label, _ in self._hashes}

    def update(self, cells: Ints, counts: np.ndarray) -> None:
        line, second = np.divmod(cells, self._width)
        labels, first = np.divmod(line, self._width)
        table = np.empty(len(cells), _CELL)
        table["first"], table["second"], table["count"] = first, second, counts
        starts = np.flatnonzero(np.diff(labels, prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], len(cells)], strict=False):
            some, is_grown = table[start:end].view("<u8"), second[start:end] >= self._fixed
            for block, part in enumerate((some[~is_grown], some[is_grown])):
                self._hashes[int(labels[start]), block].update(part.data)

    def digests(self, label: int, name: str) -> list[bytes]:
        """Of a class's part in the fixed trees and, if there are any, in the grown ones."""
        hashes = (self._hashes.get((label, block), hashlib.sha256()) for block in range(2))
        return [
            sha256(framed(name, t, h.digest())) for t, h in zip(self._trees, hashes, strict=False)
        ]

    def sign(
        self, device: Identity, fleet: str, names: list[str], statement: Statement
    ) -> SignedInput:
        """`statement` comes without its parts. A class without rows has them like any other."""
        salts, parts = [], []
        for label, name in enumerate(names):
            digests = [*self.digests(label, name), name.encode()][:2]
            first, second = (hmac.digest(device.secret, each, "sha256")[:16] for each in digests)
            salts.append((first, second))
            parts.append((sha256(framed(first, digests[0])), sha256(framed(second, digests[1]))))
        body = msgspec.msgpack.encode(msgspec.structs.replace(statement, parts=parts))
        return SignedInput(device.public.signing, device.signed(body, (_CONTEXT, fleet)), salts)


_STATEMENTS = msgspec.msgpack.Decoder(Statement)


def own_digest(counts: PackedStatistics, salt: bytes) -> bytes:
    return sha256(framed("rescind/own-input", salt, counts.digest()))


def deletion_id(name: str) -> bytes:
    """From the id of a withdrawal or of an erasure's selector."""
    return bytes.fromhex(name)[:8]
