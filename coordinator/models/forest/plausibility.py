"""Reject statistics that no real rows could produce. They may still be of invented rows."""

import numpy as np

from protocol.arrays import Ints
from protocol.errors import Rejected
from protocol.model.statistics import MOST_CELLS, MOST_ROWS, Statistics

_ROUNDING = 1e-9  # for each row


def check(statistics: Statistics, trees: int, leaves: int) -> None:
    """`leaves` are those of the whole forest."""
    rows, cells, counts = statistics.rows, statistics.cells, statistics.counts
    if (rows < 0).any() or (counts <= 0).any():
        raise Rejected("implausible", "a count is negative")
    if rows.sum() > MOST_ROWS or len(cells) > MOST_CELLS:
        raise Rejected("oversized", "too many rows")
    if (np.diff(cells, prepend=-1, append=len(rows) * leaves * leaves) <= 0).any():
        raise Rejected("malformed", "cells are out of order or range")
    labels, first, second = statistics.places(leaves)
    if (first > second).any():
        raise Rejected("implausible", "a cell under the diagonal makes it asymmetric")
    for label in np.union1d(labels, np.flatnonzero(rows)):
        own = slice(*np.searchsorted(labels, [label, label + 1]))
        reached, places = np.unique(np.stack([first[own], second[own]]), return_inverse=True)
        table, (down, across) = np.zeros((len(reached),) * 2), places.reshape(2, -1)
        table[down, across] = table[across, down] = counts[own]
        _check_class(table, reached * trees // leaves, trees, int(rows[label]))


def _check_class(table: np.ndarray, tree_of: Ints, trees: int, rows: int) -> None:
    """Each row reaches one leaf of every tree, so every way of summing must agree."""
    in_tree, singles = np.eye(trees)[tree_of], table.diagonal()
    if (singles @ in_tree != rows).any() or (table @ in_tree != singles[:, None]).any():
        raise Rejected("implausible", "the cells are inconsistent with their count")
    try:
        np.linalg.cholesky(table + _ROUNDING * rows * np.eye(len(table)))
    except np.linalg.LinAlgError as error:
        raise Rejected("implausible", "the cells are no sum of squares") from error
