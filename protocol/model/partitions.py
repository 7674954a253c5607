"""A forest's fixed trees. Each cuts a few columns into cells, and hashes a cell to a leaf.

They follow from the fleet's columns alone. No flow has shaped them, so no removal touches them.
"""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from protocol.arrays import Floats, Ints

STEPS_PER_OCTAVE = 8
FINEST = 1e-3  # below it the grid is linear
HIGHEST_LEVEL, HIGHEST_PORT = 1000, 2**16  # the first is still finite as float32
_PORT = re.compile(r"port$|_p$", re.IGNORECASE)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Cut(Struct, frozen=True, array_like=True):
    """A numeric column in bins of `width` levels of the grid. At width 0, each port is a bin."""

    column: int
    width: int
    offset: int
    factor: int


class Partition(Struct, frozen=True, array_like=True):
    """A cell's key is the sum of each bin's number, and each word's CRC-32, times its factor."""

    cuts: list[Cut]
    word_factors: list[int]  # by categorical column; 0 for one that it ignores


def is_port(column: str) -> bool:
    """Neighbouring ports are unrelated, so a tree may keep their values apart."""
    return bool(_PORT.search(column.replace(".", "_")))


def levels(numbers: Floats) -> Ints:
    """Each number's place on a logarithmic grid, whose steps are 9% apart."""
    values = numbers.astype(np.float64)
    steps = np.minimum(STEPS_PER_OCTAVE * np.log2(1 + np.abs(values) / FINEST), HIGHEST_LEVEL)
    return np.asarray(np.rint(np.copysign(steps, values)), np.int64)


def ports(numbers: Floats) -> Ints:
    return np.asarray(
        np.rint(np.minimum(np.maximum(numbers, -HIGHEST_PORT), HIGHEST_PORT)), np.int64
    )


class Partitions:
    """All of a forest's, as arrays. Only whole numbers are hashed, so every processor agrees."""

    def __init__(self, partitions: Sequence[Partition], numeric: int, leaves: int) -> None:
        slots = max(len(each.cuts) for each in partitions)
        table = np.zeros((4, slots, len(partitions), 1), np.int64)
        for tree, partition in enumerate(partitions):
            for slot, cut in enumerate(partition.cuts):
                line = cut.column if cut.width else numeric + cut.column
                table[:, slot, tree, 0] = line, cut.width, cut.offset, cut.factor
        self._lines, self._widths = table[0, ..., 0], table[1].clip(1).astype(np.int32)
        self._offsets, self._factors = table[2].astype(np.int32), table[3]
        self._word_factors = np.array([each.word_factors for each in partitions], np.int64)
        self._leaves, self._starts = np.uint64(leaves), leaves * np.arange(len(partitions))

    def leaves_of(self, numbers: Floats, words: NDArray[np.object_]) -> Ints:
        """For each row and tree, the leaf's number in the whole forest."""
        values = np.concatenate([levels(numbers.T), ports(numbers.T)], dtype=np.int32)
        bins = (values[self._lines] + self._offsets) // self._widths
        codes = np.fromiter(map(_code, words.ravel().tolist()), np.int64).reshape(words.shape)
        keys = ((bins * self._factors).sum(axis=0) + self._word_factors @ codes.T).view(np.uint64)
        mixed = (keys ^ keys >> np.uint64(32)) * _MIXER >> np.uint64(32)
        return np.asarray((mixed * self._leaves >> np.uint64(32)).view(np.int64).T + self._starts)


@lru_cache(1024)
def _code(word: str) -> int:
    return zlib.crc32(word.encode())
