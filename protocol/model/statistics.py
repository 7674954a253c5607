"""The `exact` model's statistics: for each class, how many rows reach each pair of leaves.

They are whole numbers, so sums of them are the same in any order, and differences are exact.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from protocol.arrays import Ints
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
        rows, cells, counts = [], [], []
        for label, pages in enumerate(by_class):
            table, total = np.zeros(width * width, np.int64), 0
            for leaves, copies in pages:
                total += int(copies.sum())
                for tree in range(leaves.shape[1]):
                    pairs = leaves[:, tree, None] * width + leaves[:, tree:]
                    np.add.at(table, pairs.ravel(), np.repeat(copies, pairs.shape[1]))
            used = np.flatnonzero(table if total else table[:0])
            rows.append(total)
            cells.append(used + label * width * width)
            counts.append(table[used])
        return cls(np.array(rows, np.int64), np.concatenate(cells), np.concatenate(counts))

    def __add__(self, other: "Statistics") -> "Statistics":
        cells, places = np.unique(np.concatenate([self.cells, other.cells]), return_inverse=True)
        counts = np.zeros_like(cells)
        np.add.at(counts, places, np.concatenate([self.counts, other.counts]))
        return Statistics(self.rows + other.rows, cells[counts != 0], counts[counts != 0])

    def __sub__(self, other: "Statistics") -> "Statistics":
        return self + Statistics(-other.rows, other.cells, -other.counts)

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
