"""The head, by ridge regression. Everything before the last division is integer arithmetic."""

import zlib
from collections.abc import Sequence

import numpy as np

from edge_sdk.common.learning.training import MOST_IN_MEMORY
from protocol.arrays import Floats, Ints
from protocol.model.manifest import Graphs
from protocol.model.statistics import Statistics

FULL_WEIGHT = 2**12
_CLASS_UNIT = 2**15
TILT = 0.35  # a row weighs its class's count to the minus this
RIDGE = 20.0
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


def device_weight(statistics: Statistics) -> int:
    """However many rows a device claims, they weigh no more than it could train on elsewhere."""
    return min(FULL_WEIGHT, FULL_WEIGHT * MOST_IN_MEMORY // max(1, int(statistics.rows.sum())))


def solve(parts: Sequence[tuple[Statistics, int]], leaves: int, excluded: list[int]) -> Floats:
    """A (leaves, classes) table, flat, from statistics and their weights."""
    import scipy.linalg

    rows = np.sum([statistics.rows * weight for statistics, weight in parts], axis=0)
    rows[excluded] = 0
    taught = np.flatnonzero(rows)
    tilts = np.zeros_like(rows)
    tilts[taught] = np.ceil(_CLASS_UNIT * (rows[taught] / rows[taught].min()) ** -TILT)
    pairs, singles = _sums(parts, leaves, tilts)
    unit = int(rows @ tilts) / (int(rows.sum()) / FULL_WEIGHT)  # the mean weight of a row
    gram = pairs / unit + RIDGE * np.eye(leaves)
    table = np.zeros((leaves, len(rows)))
    table[:, taught] = scipy.linalg.cho_solve(
        scipy.linalg.cho_factor(gram, lower=False), singles[:, taught] / unit
    )
    return (SHARPNESS * table).astype(np.float32).ravel()


def _sums(parts: Sequence[tuple[Statistics, int]], leaves: int, tilts: Ints) -> tuple[Ints, Ints]:
    """Weighted rows by pair of leaves, as an upper triangle, and by leaf and class."""
    pairs, singles = np.zeros(leaves * leaves, np.int64), np.zeros((leaves, len(tilts)), np.int64)
    for statistics, weight in parts:
        labels, first, second = statistics.places(leaves)
        weighted, same = statistics.counts * weight * tilts[labels], first == second
        np.add.at(pairs, first * leaves + second, weighted)
        singles[first[same], labels[same]] += weighted[same]
    return pairs.reshape(leaves, leaves), singles


def exact_graphs(leaves: int, classes: int) -> Graphs:
    """With which devices answer: a row's logits are the sum of its leaves' weights."""
    from onnx import parser

    size = leaves * classes
    predict = parser.parse_model(_PREDICT.format(size=size, leaves=leaves, classes=classes))
    return Graphs(zlib.compress(predict.SerializeToString()), zlib.compress(b""), size, 0, 0)
