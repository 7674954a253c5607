"""What a fleet's benign traffic looks like to its forest: the pairs of leaves that it reaches."""

import zlib

import numpy as np
from msgspec import Struct

from protocol.arrays import Ints
from protocol.errors import Rejected

DEFAULT_BUDGET = 1.0  # percent


class Familiar(Struct, frozen=True):
    pairs: bytes  # zlib of a bit for each cell i * leaves + j with i <= j, highest bit first
    expected: float  # how many of a new benign flow's pairs are not among them, on average
    budget: float = DEFAULT_BUDGET  # of false alarms

    @classmethod
    def of(cls, cells: Ints, leaves: int, expected: float) -> "Familiar":
        bits = np.zeros(_size(leaves), np.uint8)
        np.bitwise_or.at(bits, cells >> 3, (128 >> (cells & 7)).astype(np.uint8))
        return cls(zlib.compress(bits.tobytes()), expected)

    @property
    def limit(self) -> float:
        """Of unseen pairs. Markov's bound, halved as it may be where higher counts are rarer."""
        return self.expected / (2 * self.budget / 100)


class KnownPairs:
    """A `Familiar`, unpacked."""

    def __init__(self, familiar: Familiar, trees: int, leaves: int) -> None:
        try:
            bits = zlib.decompressobj().decompress(familiar.pairs, _size(leaves) + 1)
        except zlib.error as error:
            raise Rejected("malformed", str(error)) from error
        if len(bits) != _size(leaves):
            raise Rejected("malformed", "the familiar pairs do not fit the forest")
        self._bits, self._leaves = np.frombuffer(bits, np.uint8), leaves
        reached = self._has(np.arange(leaves) * (leaves + 1)).reshape(trees, -1)
        self._standing = np.flatnonzero(reached.any(axis=1))

    @property
    def per_flow(self) -> int:
        return len(self._standing) * (len(self._standing) + 1) // 2

    def unseen(self, leaves: Ints) -> Ints:
        """For each row of `Forest.leaves_of`. A leaf also pairs with itself."""
        leaves, seen = leaves[:, self._standing], np.zeros(len(leaves), np.int64)
        for tree in range(leaves.shape[1]):
            seen += self._has(leaves[:, tree, None] * self._leaves + leaves[:, tree:]).sum(axis=1)
        return self.per_flow - seen

    def _has(self, cells: Ints) -> Ints:
        return np.asarray(self._bits[cells >> 3] >> (~cells & 7) & 1)


def _size(leaves: int) -> int:
    return -(-(leaves**2) // 8)
