"""A forest's statistics: for each class, how many rows reach each pair of leaves.

They are whole numbers, so sums of them are the same in any order, and differences are exact.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated

import numpy as np
from msgspec import Meta, Struct

from protocol.arrays import Ints, Mask
from protocol.crypto.keys import framed
from protocol.errors import Rejected

MOST_CELLS = 2**23
MOST_ROWS = 10**8
_MOST_SPOOLED, _ROWS_AT_ONCE = 2**18, 2048  # bytes, and rows
_GAP_BYTES, _COUNT_BYTES = 5, 4  # a gap may pass over many classes

Pages = Iterable[tuple[Ints, Ints]]  # of one class: its rows' leaves, and their copies


class PackedStatistics(Struct, frozen=True):
    """Statistics, or a change to them, as they travel and are stored."""

    rows: list[Annotated[int, Meta(ge=-MOST_ROWS, le=MOST_ROWS)]]  # by class
    size: Annotated[int, Meta(ge=0, le=MOST_CELLS)]
    gaps: bytes  # between the cells
    counts: bytes

    @classmethod
    def count(
        cls,
        by_class: Iterable[Pages],
        width: int,
        scratch: str | None = None,
        on_cells: Callable[[Ints, np.ndarray], object] | None = None,
    ) -> "PackedStatistics":
        """In little memory: what grows large waits in nameless files in the `scratch` folder."""
        spooled, rows, last = partial(SpooledTemporaryFile, _MOST_SPOOLED, dir=scratch), [], 0
        with spooled() as gaps, spooled() as counts:
            for label, pages in enumerate(by_class):
                with spooled() as spool:
                    total, trees = _spool(pages, spool)
                    rows.append(total)
                    for cells, found in _pair_counts(spool, trees, width):
                        cells += label * width**2
                        if on_cells:
                            on_cells(cells, found)
                        gaps.write(_as_bytes(np.diff(cells, prepend=last), _GAP_BYTES))
                        counts.write(_as_bytes(found, _COUNT_BYTES))
                        last = int(cells[-1])
            size = gaps.tell() // _GAP_BYTES
            return cls(rows, size, _pack(gaps, _GAP_BYTES), _pack(counts, _COUNT_BYTES))

    def unpack(self) -> "Statistics":
        gaps, counts = (_unpack(data, self.size) for data in (self.gaps, self.counts))
        return Statistics(np.array(self.rows, np.int64), np.cumsum(gaps), counts)

    def digest(self) -> bytes:
        """Of the numbers, however they were compressed. It too takes little memory."""
        digest = hashlib.sha256(framed("rescind/statistics", *map(str, self.rows)))
        for data in (self.gaps, self.counts):
            reader = zlib.decompressobj()
            while piece := reader.decompress(data, _MOST_SPOOLED):
                digest.update(piece)
                data = reader.unconsumed_tail
        return digest.digest()


@dataclass(frozen=True)
class Statistics:
    """The cells that are not zero: (class * width + i) * width + j, for leaves i <= j."""

    rows: Ints
    cells: Ints
    counts: Ints

    @classmethod
    def count(cls, by_class: Iterable[Pages], width: int) -> "Statistics":
        return PackedStatistics.count(by_class, width).unpack()

    @classmethod
    def nothing(cls, classes: int) -> "Statistics":
        return cls(np.zeros(classes, np.int64), *np.zeros((2, 0), np.int64))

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

    def diagonal(self, width: int) -> "Statistics":
        """The rows in each single leaf."""
        _, first, second = self.places(width)
        return self.only(first == second)

    def at(self, cells: Ints) -> Ints:
        if not len(self.cells):
            return np.zeros_like(cells)
        places = np.searchsorted(self.cells, cells).clip(max=len(self.cells) - 1)
        return np.asarray(self.counts[places] * (self.cells[places] == cells))

    def exceeds(self, other: "Statistics") -> bool:
        """Whether any count is higher than it is in `other`."""
        return bool((self.counts > other.at(self.cells)).any())

    def places(self, width: int) -> tuple[Ints, Ints, Ints]:
        """Each cell's class and its two leaves."""
        line, second = np.divmod(self.cells, width)
        return *np.divmod(line, width), second

    def pack(self) -> PackedStatistics:
        numbers = (np.diff(self.cells, prepend=0), _GAP_BYTES), (self.counts, _COUNT_BYTES)
        gaps, counts = (_pack(BytesIO(_as_bytes(each, size)), size) for each, size in numbers)
        return PackedStatistics(self.rows.tolist(), len(self.cells), gaps, counts)

    def _with(self, new: list[tuple[Ints, Ints]]) -> "Statistics":
        cells, counts = zip((self.cells, self.counts), *new, strict=True)
        return self.gathered(self.rows, np.concatenate(cells), np.concatenate(counts))


def _row_type(trees: int) -> np.dtype:
    return np.dtype([("leaves", "<u2", (trees,)), ("copies", "<i4")])


def _spool(pages: Pages, spool: IO[bytes]) -> tuple[int, int]:
    """How many rows there were, and how many trees."""
    total = trees = 0
    for leaves, copies in pages:
        total, trees = total + int(copies.sum()), leaves.shape[1]
        rows = np.empty(len(leaves), _row_type(trees))
        rows["leaves"], rows["copies"] = leaves, copies
        spool.write(rows.tobytes())
    return total, trees


def _pair_counts(spool: IO[bytes], trees: int, width: int) -> Iterator[tuple[Ints, np.ndarray]]:
    """Cells and counts, for one tree at a time: its leaves by its own and all later ones."""
    kind = _row_type(trees)
    for tree in range(trees):
        start = tree * (size := width // trees)
        strip = np.zeros(size * (across := width - start), np.int32)
        spool.seek(0)
        while len(rows := np.frombuffer(spool.read(_ROWS_AT_ONCE * kind.itemsize), kind)):
            later = rows["leaves"][:, tree:].astype(np.int64) - start
            pairs = later[:, :1] * across + later
            np.add.at(strip, pairs.ravel(), np.repeat(rows["copies"], pairs.shape[1]))
        if len(used := np.flatnonzero(strip != 0)):
            yield (start + used // across) * width + start + used % across, strip[used]


def _as_bytes(values: np.ndarray, size: int) -> bytes:
    return values.astype("<i8").view(np.uint8).reshape(-1, 8)[:, :size].tobytes()


def _pack(values: IO[bytes], size: int) -> bytes:
    """All numbers' first bytes, then all their second and so on. Most such planes are zero."""
    packer, pieces = zlib.compressobj(), []
    for plane in range(size):
        values.seek(0)
        while chunk := values.read(size * 2**16):
            pieces.append(packer.compress(chunk[plane::size]))
    return b"".join([*pieces, packer.flush()])


def _unpack(data: bytes, values: int) -> Ints:
    try:
        planes = zlib.decompressobj().decompress(data, _GAP_BYTES * values + 1)
    except zlib.error as error:
        raise Rejected("malformed", str(error)) from error
    if len(planes) not in (_GAP_BYTES * values, _COUNT_BYTES * values):
        raise Rejected("malformed", f"expected {values} values")
    # They become the upper bytes of 64-bit numbers, so that shifting them down keeps the sign.
    size, numbers = len(planes) // max(1, values), np.zeros((values, 8), np.uint8)
    numbers[:, 8 - size :] = np.frombuffer(planes, np.uint8).reshape(size, values).T
    return np.asarray(numbers.view("<i8").ravel() >> 8 * (8 - size), np.int64)
