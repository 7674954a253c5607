"""RFC 6962 Merkle trees: roots and inclusion proofs."""

from collections.abc import Sequence

from protocol.crypto.keys import sha256
from protocol.errors import VerificationError


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry)


def _node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right)


class Tree:
    """Built level by level. An unpaired node moves up unchanged, which gives the RFC's shape."""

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
