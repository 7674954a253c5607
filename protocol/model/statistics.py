"""A forest's statistics: for each class, how many rows reach each pair of leaves.

They are whole numbers, so sums of them are the same in any order, and differences are exact.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from protocol.arrays import Ints, Mask
from protocol.crypto.keys import framed, sha256
from protocol.errors import Rejected

MOST_CELLS = 2**23
MOST_ROWS = 10**8


class PackedStatistics(Struct, frozen=True):
    """Statistics, or a change to them, as they travel and are stored."""

    rows: list[Annotated[int, Meta(ge=-MOST_ROWS, le=MOST_ROWS)]]  # by class
    size: Annotated[int, Meta(ge=0, le=MOST_CELLS)]
    gaps: bytes  # between the cells
    counts: bytes

    def unpack(self) -> "Statistics":
        gaps, counts = (_unpack(data, self.size) for data in (self.gaps, self.counts))
        return Statistics(np.array(self.rows, np.int64), np.cumsum(gaps), counts)


@dataclass(frozen=True)
class Statistics:
    """The cells that are not zero: (class * width + i) * width + j, for leaves i <= j."""

    rows: Ints
    cells: Ints
    counts: Ints

    @classmethod
    def count(cls, by_class: Iterable[Iterable[tuple[Ints, Ints]]], width: int) -> "Statistics":
        """Each class comes as pages of rows' leaves and copies."""
        rows, cells, counts = [], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for label, pages in enumerate(by_class):
            total, strips = _count_pairs(pages, width)
            rows.append(total)
            while strips:  # each is freed as it is read
                strip = strips.pop(0)
                first, second = np.divmod(np.flatnonzero(strip != 0), strip.shape[1])
                start = width - strip.shape[1]
                cells.append((label * width + start + first) * width + start + second)
                counts.append(strip[first, second])
        return cls(np.array(rows, np.int64), np.concatenate(cells), np.concatenate(counts))

    @classmethod
    def gathered(cls, rows: Ints, cells: Ints, counts: Ints) -> "Statistics":
        """From cells in any order, which may repeat."""
        distinct, places = np.unique(cells, return_inverse=True)
        sums = np.zeros_like(distinct)
        np.add.at(sums, places, counts)
        return cls(rows, distinct, sums)

    @classmethod
    def total(cls, first: "Statistics", others: Iterable["Statistics"]) -> "Statistics":
        """Most cells of a fleet's devices are known already, and those need no sorting."""
        found = cls(first.rows.copy(), first.cells, first.counts.copy())
        new: list[tuple[Ints, Ints]] = []
        waiting = 0
        for part in others:
            places = np.searchsorted(found.cells, part.cells)
            known = places < len(found.cells)
            known[known] = found.cells[places[known]] == part.cells[known]
            found.counts[places[known]] += part.counts[known]
            found.rows[:] += part.rows
            new.append((part.cells[~known], part.counts[~known]))
            if (waiting := waiting + len(new[-1][0])) > len(found.cells):
                found, new, waiting = found._with(new), [], 0
        found = found._with(new) if waiting else found
        return found.only(found.counts != 0)

    def __add__(self, other: "Statistics") -> "Statistics":
        return self.total(self, [other])

    def __sub__(self, other: "Statistics") -> "Statistics":
        return self + other * -1

    def __mul__(self, factor: int) -> "Statistics":
        return Statistics(self.rows * factor, self.cells, self.counts * factor)

    def only(self, kept: Mask) -> "Statistics":
        return Statistics(self.rows, self.cells[kept], self.counts[kept])

    def places(self, width: int) -> tuple[Ints, Ints, Ints]:
        """Each cell's class and its two leaves."""
        line, second = np.divmod(self.cells, width)
        return *np.divmod(line, width), second

    def digest(self) -> bytes:
        arrays = (array.astype("<i8").tobytes() for array in (self.rows, self.cells, self.counts))
        return sha256(framed("rescind/statistics", *arrays))

    def pack(self) -> PackedStatistics:
        gaps = np.diff(self.cells, prepend=0)
        return PackedStatistics(self.rows.tolist(), len(gaps), _pack(gaps), _pack(self.counts))

    def _with(self, new: list[tuple[Ints, Ints]]) -> "Statistics":
        cells, counts = zip((self.cells, self.counts), *new, strict=True)
        return self.gathered(self.rows, np.concatenate(cells), np.concatenate(counts))


def _count_pairs(pages: Iterable[tuple[Ints, Ints]], width: int) -> tuple[int, list[np.ndarray]]:
    """The rows, and for each tree a strip: its leaves by its own and all later ones.

    A square table of 64-bit counts would take most of an agent's memory.
    """
    total, strips = 0, list[np.ndarray]()
    for leaves, copies in pages:
        size, amounts = width // leaves.shape[1], copies.astype(np.int32)
        strips = strips or [np.zeros((size, width - at), np.int32) for at in range(0, width, size)]
        total += int(copies.sum())
        for tree, strip in enumerate(strips):
            later = leaves[:, tree:] - tree * size
            pairs = later[:, :1] * strip.shape[1] + later
            np.add.at(strip.ravel(), pairs.ravel(), np.repeat(amounts, pairs.shape[1]))
    return total, strips


def _pack(values: Ints) -> bytes:
    """All first bytes, then all second bytes and so on: most of those planes are zero."""
    return zlib.compress(values.astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes())


def _unpack(data: bytes, size: int) -> Ints:
    try:
        planes = zlib.decompressobj().decompress(data, 4 * size + 1)
    except zlib.error as error:
        raise Rejected("malformed", str(error)) from error
    if len(planes) != 4 * size:
        raise Rejected("malformed", f"expected {size} values")
    return np.frombuffer(planes, np.uint8).reshape(4, -1).T.ravel().view("<i4").astype(np.int64)
