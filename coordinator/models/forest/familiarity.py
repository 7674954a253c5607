"""Which pairs of leaves are familiar. It follows from the same counts as the head does."""

import numpy as np

from coordinator.store.ledger import FULL_WEIGHT
from protocol.arrays import Mask
from protocol.model.familiar import Familiar
from protocol.model.manifest import Classes
from protocol.model.statistics import Statistics

_LEAST_ROWS = 2  # so that one mislabelled flow hides no attack, and no single flow is published


def familiar(totals: Statistics, used: Mask, classes: Classes) -> Familiar | None:
    """None without a tree or a benign row."""
    benign, width = [index for index in classes.benign if index in classes.live], len(used)
    if not (used.any() and (rows := int(totals.rows[benign].sum()))):
        return None
    counted = totals.only(np.isin(totals.cells // width**2, benign))
    _, first, second = counted.places(width)
    kept = used[first] & used[second]
    pairs = Statistics.gathered(counted.rows, (first * width + second)[kept], counted.counts[kept])
    # Good and Turing: a row that came last would have found its pairs new if so few reach them.
    new = int(pairs.counts[pairs.counts <= _LEAST_ROWS * FULL_WEIGHT].sum())
    known = pairs.cells[pairs.counts > (_LEAST_ROWS - 1) * FULL_WEIGHT]
    return Familiar.of(known, width, new / rows)
