"""What a device works out from its rows' leaves in a forest, a tree at a time to spare memory."""

import numpy as np
from numpy.typing import NDArray

from protocol.arrays import Floats, Ints

Leaves = NDArray[np.uint8]  # by tree and row: the leaf's number within its tree
_ROWS_AT_ONCE = 256
_MOST_STEPS, _CLOSE_ENOUGH = 40, 1e-3  # of conjugate gradients


class Pairs:
    """A set of pairs of leaves: a bit for each, by pair of trees. A leaf also pairs with itself."""

    def __init__(self, bits: bytes, trees: int, leaves: int) -> None:
        self.bits, self._leaves = bits, leaves
        self._first, self._second = np.triu_indices(trees)
        self._bytes = np.frombuffer(bits, np.uint8)
        self._starts = np.arange(self.per_flow, dtype=np.int32)[:, None]
        self._starts *= 8 * len(bits) // self.per_flow

    @classmethod
    def reached(cls, rows: Leaves, copies: Ints, leaves: int, least: int) -> tuple["Pairs", float]:
        """Those that `least` rows reach, and how many others a new row may expect to reach.

        That is Good and Turing's estimate: a row that had come last would have found a pair new if
        only `least` rows reach it, itself included.
        """
        bits, new, weights = [], 0.0, copies.astype(np.float64)
        for first, second in zip(*np.triu_indices(len(rows)), strict=True):
            counts = np.bincount(rows[first] * np.intp(leaves) + rows[second], weights, leaves**2)
            bits.append(np.packbits(counts >= least).tobytes())
            new += float(counts.sum(where=counts <= least))
        return cls(b"".join(bits), len(rows), leaves), new / max(1, int(copies.sum()))

    @property
    def per_flow(self) -> int:
        return len(self._first)

    def unseen(self, rows: Leaves) -> Ints:
        """For each row, how many of its pairs are not in the set."""
        found = np.empty(rows.shape[1], np.int64)
        for start in range(0, len(found), _ROWS_AT_ONCE):
            some = rows[:, start : start + _ROWS_AT_ONCE].astype(np.int32)
            bit = (some * self._leaves)[self._first]
            bit += some[self._second]
            bit += self._starts
            seen = self._bytes.take(bit >> 3) << (bit.astype(np.uint8) & 7) >> 7
            found[start : start + _ROWS_AT_ONCE] = self.per_flow - seen.sum(axis=0, dtype=np.int16)
        return found


def within_trees(inputs: Floats, leaves: int) -> Leaves:
    """From a forest's inputs."""
    return np.asarray(inputs.T - leaves * np.arange(inputs.shape[1])[:, None], np.uint8)


def votes(table: np.ndarray, rows: Leaves) -> np.ndarray:
    """For each row, the sum of its leaves' entries in a table of trees by leaves."""
    total = np.zeros((rows.shape[1], *table.shape[2:]))
    for entries, of_tree in zip(table, rows, strict=True):
        total += entries.take(of_tree, axis=0)
    return total


def ridge(
    rows: Leaves, weights: np.ndarray, targets: np.ndarray, leaves: int, penalty: float
) -> np.ndarray:
    """A table of trees by leaves, whose votes come near to the `targets`.

    By conjugate gradients, since the Gram matrix alone would take more memory than a gateway has.
    """

    def by_leaf(values: np.ndarray) -> np.ndarray:
        weighted = weights * values
        return np.array([np.bincount(of_tree, weighted, leaves) for of_tree in rows])

    residual, diagonal = by_leaf(targets), by_leaf(np.ones_like(targets)) + penalty
    table, direction = np.zeros_like(residual), residual / diagonal
    first = size = np.vdot(residual, direction)
    for _ in range(_MOST_STEPS):
        if size <= _CLOSE_ENOUGH**2 * first:
            break
        change = by_leaf(votes(direction, rows)) + penalty * direction
        step = size / np.vdot(direction, change)
        table += step * direction
        residual -= step * change
        size, last = np.vdot(residual, residual / diagonal), size
        direction = residual / diagonal + size / last * direction
    return table
