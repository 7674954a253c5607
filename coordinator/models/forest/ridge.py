"""The head, by ridge regression. The same sum of counts gives the same weights, bit for bit."""

from dataclasses import dataclass

import numpy as np

from coordinator.store.ledger import FULL_WEIGHT
from protocol.arrays import Ints, Mask
from protocol.model.manifest import SHARPNESS, Classes
from protocol.model.statistics import Statistics

_CLASS_UNIT = 2**15


@dataclass(frozen=True)
class System:
    """The factored Gram matrix. A weighted row of a class counts as its tilt over `unit`."""

    factor: tuple[np.ndarray, bool]
    used: Mask
    tilts: Ints
    unit: float

    def solve(self, table: np.ndarray) -> np.ndarray:
        import scipy.linalg

        solved = np.zeros(table.shape)
        solved[self.used] = scipy.linalg.cho_solve(
            self.factor, table[self.used], check_finite=False
        )
        return solved


@dataclass(frozen=True)
class Head:
    ridge: float
    tilt: float  # a row weighs its class's count to the minus this

    def solve(self, totals: Statistics, used: Mask, classes: Classes) -> np.ndarray | None:
        """A (leaves, classes) table, in which only the `used` leaves get weights."""
        if (system := self.system(totals, used, classes)) is None:
            return None
        rows = by_leaf(totals.diagonal(len(used)), len(used), len(classes.names))
        return np.asarray(SHARPNESS * system.solve(rows * system.tilts / system.unit))

    def system(self, totals: Statistics, used: Mask, classes: Classes) -> System | None:
        """None if there is no row or no tree."""
        import scipy.linalg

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
        # The transpose is in LAPACK's order, so that it is factored in place.
        factor = scipy.linalg.cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False)
        return System(factor, used, tilts, unit)


def by_leaf(diagonal: Statistics, leaves: int, classes: int) -> Ints:
    """As a (leaves, classes) table."""
    (labels, first, _), table = diagonal.places(leaves), np.zeros((leaves, classes), np.int64)
    table[first, labels] = diagonal.counts
    return table


def blank(leaves: int, trees: int, classes: Classes) -> np.ndarray:
    """With nothing to go on, it raises no alert."""
    table = np.zeros((leaves, len(classes.names)))
    table[:, [index for index in classes.benign if index in classes.live][:1]] = SHARPNESS / trees
    return table


def _pairs(totals: Statistics, used: Mask, tilts: Ints) -> np.ndarray:
    """Weighted rows by pair of used leaves, as an upper triangle."""
    labels, first, second = totals.places(len(used))
    kept, number, size = used[first] & used[second], np.cumsum(used) - 1, int(used.sum())
    places, weighted = number[first] * size + number[second], totals.counts * tilts[labels]
    return np.bincount(places[kept], weighted[kept], size * size).reshape(size, size)
