"""RFC 6962's Merkle tree, with its proofs of inclusion and of consistency."""

from collections.abc import Sequence
from hashlib import sha256

from protocol.errors import VerificationError


class Tree:
    """Level by level. An unpaired node moves up unchanged."""

    def __init__(self, entries: Sequence[bytes]) -> None:
        self.size, self._levels = len(entries), [list(map(_leaf_hash, entries))]
        while len(level := self._levels[-1]) > 1:
            parents = list(map(_node_hash, level[::2], level[1::2]))
            self._levels.append(parents + level[2 * len(parents) :])

    @property
    def root(self) -> bytes:
        return self._levels[-1][0] if self.size else sha256(b"").digest()

    def proof(self, index: int, height: int = 0) -> list[bytes]:
        """Of a leaf, or of a node above the leaves."""
        siblings = (((index >> up) ^ 1, level) for up, level in enumerate(self._levels[height:]))
        return [level[sibling] for sibling, level in siblings if sibling < len(level)]

    def consistency(self, old_size: int) -> list[bytes]:
        """That it begins with the tree of that size: its last whole subtree, with the path."""
        if not 0 < old_size < self.size:
            return []
        height, index = _last_subtree(old_size)
        return ([self._levels[height][index]] if index else []) + self.proof(index, height)


def verify_inclusion(
    entry: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> None:
    if root_of(entry, index, size, proof) != root:
        raise VerificationError("a log entry is not included in the signed checkpoint")


def root_of(entry: bytes, index: int, size: int, proof: Sequence[bytes]) -> bytes:
    """To which a proof of inclusion leads."""
    if not 0 <= index < size:
        raise VerificationError(f"entry {index} lies outside a log of {size}")
    return _climb(_leaf_hash(entry), index, size - 1, proof)[1]


def is_consistent(old: tuple[int, bytes], new: tuple[int, bytes], proof: Sequence[bytes]) -> bool:
    """Whether a tree begins with another. Each is given by its size and its root."""
    (old_size, old_root), (size, root) = old, new
    if not 0 < old_size < size:
        return not old_size or old == new
    height, index = _last_subtree(old_size)
    node, *path = (proof or [b""]) if index else [old_root, *proof]
    return _climb(node, index, (size - 1) >> height, path) == (old_root, root)


def _last_subtree(size: int) -> tuple[int, int]:
    """Its height, and its place on that level."""
    height = (size & -size).bit_length() - 1
    return height, (size >> height) - 1


def _climb(node: bytes, index: int, last: int, path: Sequence[bytes]) -> tuple[bytes, bytes]:
    """The root of the tree that ends with this node, and of the whole. Empty for a bad path."""
    prefix, siblings = node, list(path)
    while last and siblings:
        if index % 2:
            prefix, node = _node_hash(siblings[0], prefix), _node_hash(siblings.pop(0), node)
        elif index < last:
            node = _node_hash(node, siblings.pop(0))
        index, last = index // 2, last // 2
    return (b"", b"") if last or siblings else (prefix, node)


def _leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def _node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()
