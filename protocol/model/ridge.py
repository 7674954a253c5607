"""The head, by ridge regression. The same sum of counts gives the same weights, bit for bit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from protocol.arrays import Ints, Mask
from protocol.model.manifest import SHARPNESS, Classes
from protocol.model.statistics import Statistics

FULL_WEIGHT = 2**12  # of a row in a forest's totals
_CLASS_UNIT = 2**15

# From the upper triangle of a positive definite matrix, which it may overwrite, and a table.
Solver = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class System:
    """The normal equations. A weighted row of a class counts as its tilt over `unit`."""

    gram: np.ndarray  # its upper triangle, for the leaves that are `used`
    used: Mask
    tilts: Ints
    unit: float

    def weights(self, totals: Statistics, solve: Solver) -> np.ndarray:
        rows = by_leaf(totals.diagonal(len(self.used)), len(self.used), len(self.tilts))
        return np.asarray(SHARPNESS * self.solve(rows * self.tilts / self.unit, solve))

    def solve(self, table: np.ndarray, solve: Solver) -> np.ndarray:
        solved = np.zeros(table.shape)
        solved[self.used] = solve(self.gram, table[self.used])
        return solved


@dataclass(frozen=True)
class Head:
    ridge: float
    tilt: float  # a row weighs its class's count to the minus this

    def solve(
        self, totals: Statistics, used: Mask, classes: Classes, trees: int, solve: Solver
    ) -> np.ndarray:
        """A (leaves, classes) table, in which only the `used` leaves get weights."""
        if system := self.system(totals, used, classes):
            return system.weights(totals, solve)
        blank = np.zeros(
            (len(used), len(classes.names))
        )  # with nothing to go on, it raises no alert
        blank[:, [i for i in classes.benign if i in classes.live][:1]] = SHARPNESS / trees
        return blank

    def system(self, totals: Statistics, used: Mask, classes: Classes) -> System | None:
        """None if there is no row or no tree."""
        rows = totals.rows.copy()
        rows[classes.masked] = 0
        if not (rows.any() and used.any()):
            return None
        taught, tilts = np.flatnonzero(rows), np.zeros_like(rows)
        tilts[taught] = np.ceil(_CLASS_UNIT * (rows[taught] / rows[taught].min()) ** -self.tilt)
        unit = int(rows @ tilts) / (int(rows.sum()) / FULL_WEIGHT)  # the mean weight of a row
        # A leaf that no row reaches would get no weight anyway.
        used = used & by_leaf(totals.diagonal(len(used)), len(used), len(rows))[:, taught].any(1)
        gram = _pairs(totals, used, tilts)
        gram /= unit
        gram[np.diag_indices_from(gram)] += self.ridge
        return System(gram, used, tilts, unit)


def by_leaf(diagonal: Statistics, leaves: int, classes: int) -> Ints:
    """As a (leaves, classes) table."""
    (labels, first, _), table = diagonal.places(leaves), np.zeros((leaves, classes), np.int64)
    table[first, labels] = diagonal.counts
    return table


def weight_of(rows: int, most_rows: int) -> int:
    """However many rows a device claims, they weigh no more than `most_rows`."""
    return min(FULL_WEIGHT, FULL_WEIGHT * most_rows // max(1, rows))


def _pairs(totals: Statistics, used: Mask, tilts: Ints) -> np.ndarray:
    """Weighted rows by pair of used leaves, as an upper triangle."""
    labels, first, second = totals.places(len(used))
    kept, number, size = used[first] & used[second], np.cumsum(used) - 1, int(used.sum())
    places, weighted = number[first] * size + number[second], totals.counts * tilts[labels]
    return np.bincount(places[kept], weighted[kept], size * size).reshape(size, size)
