"""The head, by ridge regression. Everything before the last division is integer arithmetic."""

import zlib
from dataclasses import dataclass

import numpy as np

from coordinator.store.ledger import FULL_WEIGHT
from protocol.arrays import Floats, Ints, Mask
from protocol.model.manifest import Classes, Graphs
from protocol.model.statistics import Statistics
from protocol.model.trees import TREES

_CLASS_UNIT = 2**15
SHARPNESS = 7.0  # ridge outputs lie near 0 and 1, where a softmax would be almost flat
_PREDICT = """
<ir_version: 8, opset_import: ["" : 18]>
predict (float[{size}] weights, float[rows, trees] inputs)
    => (float[rows, {classes}] logits, float[rows, trees] features)
<int64[2] layout = {{{leaves}, {classes}}}, int64[1] over_trees = {{1}}>
{{
    table = Reshape(weights, layout)
    leaves = Cast<to = 7>(inputs)
    votes = Gather(table, leaves)
    logits = ReduceSum<keepdims = 0>(votes, over_trees)
    features = Identity(inputs)
}}
"""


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
        solved[self.used] = scipy.linalg.cho_solve(self.factor, table[self.used])
        return solved


@dataclass(frozen=True)
class Head:
    ridge: float
    tilt: float = 0.35  # a row weighs its class's count to the minus this

    def solve(self, totals: Statistics, used: Mask, classes: Classes) -> Floats:
        """A (leaves, classes) table, flat. Only the `used` leaves get weights."""
        if (system := self.system(totals, used, classes)) is None:
            return blank(len(used), classes)
        rows = by_leaf(totals.diagonal(len(used)), len(used), len(classes.names))
        table = SHARPNESS * system.solve(rows * system.tilts / system.unit)
        return np.asarray(table, np.float32).ravel()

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
        gram = _pairs(totals, used, tilts) / unit
        gram[np.diag_indices_from(gram)] += self.ridge
        return System(scipy.linalg.cho_factor(gram, lower=False), used, tilts, unit)


def by_leaf(diagonal: Statistics, leaves: int, classes: int) -> Ints:
    """As a (leaves, classes) table."""
    (labels, first, _), table = diagonal.places(leaves), np.zeros((leaves, classes), np.int64)
    table[first, labels] = diagonal.counts
    return table


def blank(leaves: int, classes: Classes) -> Floats:
    """With nothing to go on, it raises no alert."""
    table = np.zeros((leaves, len(classes.names)), np.float32)
    table[:, [index for index in classes.benign if index in classes.live][:1]] = SHARPNESS / TREES
    return table.ravel()


def _pairs(totals: Statistics, used: Mask, tilts: Ints) -> Ints:
    """Weighted rows by pair of used leaves, as an upper triangle."""
    labels, first, second = totals.places(len(used))
    kept, number, size = used[first] & used[second], np.cumsum(used) - 1, int(used.sum())
    pairs, weighted = np.zeros(size * size, np.int64), totals.counts * tilts[labels]
    np.add.at(pairs, (number[first] * size + number[second])[kept], weighted[kept])
    return pairs.reshape(size, size)


def forest_graphs(leaves: int, classes: int) -> Graphs:
    """With which devices answer: a row's logits are the sum of its leaves' weights."""
    from onnx import parser

    size = leaves * classes
    predict = parser.parse_model(_PREDICT.format(size=size, leaves=leaves, classes=classes))
    return Graphs(zlib.compress(predict.SerializeToString()), zlib.compress(b""), size, 0, 0)
