"""The `exact` model's features: the leaf at which a row ends, in each of a few trees."""

import numpy as np
from msgspec import Struct

from protocol.arrays import Floats, Ints

# A child is a later split of the same tree, or the complement of a leaf's number.
SPLIT = np.dtype([("input", "<i4"), ("threshold", "<f4"), ("low", "<i4"), ("high", "<i4")])


class Forest(Struct, frozen=True):
    trees: int
    leaves: int  # places in each tree; a small tree leaves some unused
    splits: bytes  # `leaves - 1` for each tree, its root first

    def leaves_of(self, inputs: Floats) -> Ints:
        """For each row and tree, the leaf's number in the whole forest."""
        splits = np.frombuffer(self.splits, SPLIT).reshape(self.trees, -1)
        places = np.zeros((len(inputs), self.trees), np.int64)
        rows, trees = np.nonzero(places >= 0)
        while len(rows):
            split = splits[trees, places[rows, trees]]
            low = inputs[rows, split["input"]] <= split["threshold"]
            places[rows, trees] = children = np.where(low, split["low"], split["high"])
            rows, trees = rows[children >= 0], trees[children >= 0]
        return ~places + self.leaves * np.arange(self.trees)
