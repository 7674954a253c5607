"""Many rows' leaves without walking the trees, by QuickScorer (Lucchese et al., SIGIR 2015).

A tree's leaves are bits, from its low side to its high one. Each split that would send a row
high rules out the leaves on its low side, and the row ends at the first leaf that is left.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from protocol.arrays import Floats, Ints

Splits = Sequence[tuple[int, float, int, int]]  # input, threshold, low child, high child

_WORD = 64
_ROWS_AT_ONCE = 512  # whose bits stay in the processor's cache


class Bitvectors:
    def __init__(self, trees: Sequence[Splits], leaves: int) -> None:
        self._words = -(-leaves // _WORD)
        self._leaves = np.zeros((len(trees), self._words * _WORD), np.int64)
        tests = defaultdict[int, list[tuple[float, int, int]]](list)
        for tree, splits in enumerate(trees):
            in_order, low_sides = _laid_out(splits)
            self._leaves[tree, : len(in_order)] = np.array(in_order) + leaves * tree
            for place, bits in low_sides.items():
                tests[splits[place][0]].append((splits[place][1], tree, bits))
        self._columns = {column: self._table(found) for column, found in tests.items()}

    def leaves_of(self, inputs: Floats) -> Ints:
        starts = range(0, len(inputs), _ROWS_AT_ONCE)
        return np.concatenate([self._find(inputs[at : at + _ROWS_AT_ONCE]) for at in starts])

    def _table(self, tests: list[tuple[float, int, int]]) -> tuple[Floats, np.ndarray]:
        """A column's thresholds, and the leaves that are left once a value is above n of them."""
        thresholds, trees, bits = zip(*tests, strict=True)
        distinct, places = np.unique(np.array(thresholds, np.float32), return_inverse=True)
        packed = b"".join(each.to_bytes(8 * self._words, "little") for each in bits)
        ruled_out = np.zeros((len(distinct) + 1, len(self._leaves), self._words), np.uint64)
        masks = np.frombuffer(packed, "<u8").reshape(len(tests), -1)
        np.bitwise_or.at(ruled_out, (places + 1, np.array(trees)), masks)
        return distinct, ~np.bitwise_or.accumulate(ruled_out)

    def _find(self, inputs: Floats) -> Ints:
        trees, columns = len(self._leaves), np.ascontiguousarray(inputs.T)
        left = np.full((len(inputs), trees, self._words), ~np.uint64(0))
        for column, (thresholds, table) in self._columns.items():
            if len(thresholds) > 1:
                left &= table.take(thresholds.searchsorted(columns[column]), axis=0)
            elif len(high := np.flatnonzero(~(columns[column] <= thresholds[0]))):  # a rare word
                left[high] &= table[1]
        first, start = left[..., -1], np.asarray(self._words - 1)
        for word in reversed(range(self._words - 1)):
            is_set = left[..., word] != 0
            first, start = np.where(is_set, left[..., word], first), np.where(is_set, word, start)
        # The lowest bit alone is a power of two, whose place is its exponent as a float.
        exponents = (first & -first).view(np.int64).astype(np.float64).view(np.int64) >> 52 & 0x7FF
        places = start * _WORD + exponents + (np.arange(trees) * self._leaves.shape[1] - 1023)
        return np.asarray(self._leaves.take(places))


def _laid_out(splits: Splits) -> tuple[list[int], dict[int, int]]:
    """The leaves from low to high, and for each split the bits of those on its low side."""
    leaves, low_sides = list[int](), dict[int, int]()

    def visit(place: int) -> None:
        if place < 0:
            return leaves.append(~place)
        start = len(leaves)
        visit(splits[place][2])
        low_sides[place] = (1 << len(leaves)) - (1 << start)
        visit(splits[place][3])

    visit(0)
    return leaves, low_sides
