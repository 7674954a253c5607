"""Grow a site's trees for the forest. The same rows and seed give the same trees."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from protocol.arrays import Ints, Mask
from protocol.model.encoder import Flows, Schema
from protocol.model.trees import (
    LEAVES,
    LONGEST_WORD,
    MOST_WORDS,
    STEPS_PER_OCTAVE,
    Split,
    Tree,
    levels,
    port_columns,
)

MOST_ROWS = 10_000  # in a tree's sample, shared equally among the site's classes
LEAST_WORD_ROWS = 20  # every device reads the trees, and a rarer word could name one flow
_COLUMNS_PER_SPLIT = 0.4
_TILT = 0.8  # a row weighs its class's count to the minus this, so that rare classes get leaves
_CONTRAST_WEIGHT = 0.03  # beside the real rows' 1
_MOVED = 0.3  # of a contrast row's numbers
_OTHER_WORD = -1

Weights = NDArray[np.float64]


class _Cut(NamedTuple):
    gain: float
    column: int
    value: int  # the highest level that goes low, or the word that goes high


def grow(schema: Schema, by_class: Sequence[Flows], count: int, seed: int) -> list[Tree]:
    """`by_class` has distinct rows, in an order that does not change."""
    flows, ports = Flows.concatenate(by_class), port_columns(schema)
    sizes = np.array([len(rows) for rows in by_class])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    words = _common_words(flows)
    codes = [
        [words.get((column, word), _OTHER_WORD) for column, word in enumerate(row)]
        for row in flows.words
    ]
    table = np.hstack([levels(flows.numbers, ports), np.array(codes, np.int64)])
    weights = sizes[labels] ** -_TILT

    def tree(number: int) -> Tree:
        random = np.random.default_rng([seed, number])
        draws = random.multinomial(len(table), np.full(len(table), 1 / len(table)))
        drawn, contrast = draws > 0, _contrast(table, ports, random)
        sample = _Sample(
            np.vstack([table[drawn], contrast]),
            np.append(labels[drawn], np.full(len(contrast), len(sizes))),
            np.append(
                (weights * draws)[drawn], np.full(len(contrast), _CONTRAST_WEIGHT * weights.mean())
            ),
            numeric=len(ports),
        )
        return _best_first(sample, list(words), random)

    return list(map(tree, range(count)))


def _common_words(flows: Flows) -> dict[tuple[int, str], int]:
    counts = Counter(pair for row in flows.words for pair in enumerate(row))
    fit = (p for p, n in counts.items() if n >= LEAST_WORD_ROWS and len(p[1]) <= LONGEST_WORD)
    common = sorted(fit, key=lambda pair: (-counts[pair], pair))[:MOST_WORDS]
    return {pair: code for code, pair in enumerate(common)}


def _contrast(table: Ints, ports: Mask, random: np.random.Generator) -> Ints:
    """Rows that the site never sees. Against them, even one class grows a tree: its fence."""
    rows = random.permuted(table, axis=0)
    numbers = rows[:, : len(ports)]
    octaves = random.normal(size=numbers.shape) * (random.random(numbers.shape) < _MOVED)
    moved = np.where(ports, numbers * 2**octaves, numbers + STEPS_PER_OCTAVE * octaves)
    numbers[:] = np.rint(moved).clip(-(2**16), 2**16)
    return rows


class _Sample:
    """Each column's distinct values are bins on one line, so one histogram serves a whole node."""

    def __init__(self, table: Ints, labels: Ints, weights: Weights, numeric: int) -> None:
        self.table, self.numeric = table, numeric
        self._labels, self._weights, self._classes = labels, weights, int(labels.max()) + 1
        found = [np.unique(column, return_inverse=True) for column in table.T]
        sizes = [len(values) for values, _ in found]
        self._values = np.concatenate([values for values, _ in found])
        self._columns = np.repeat(np.arange(len(found)), sizes)
        self._bins = (
            np.stack([places for _, places in found]) + np.cumsum([0, *sizes[:-1]])[:, None]
        )

    def best_cut(self, rows: Ints, random: np.random.Generator) -> _Cut | None:
        """By Gini, among some of the columns, or else among the others."""
        if (self._labels[rows] == self._labels[rows[0]]).all():
            return None
        columns = random.permutation(len(self._bins))
        some = max(1, int(_COLUMNS_PER_SPLIT * len(columns)))
        return self._cut(rows, columns[:some]) or self._cut(rows, columns[some:])

    def goes_high(self, rows: Ints, cut: _Cut) -> Mask:
        values = self.table[rows, cut.column]
        return np.asarray(values > cut.value if cut.column < self.numeric else values == cut.value)

    def _cut(self, rows: Ints, columns: Ints) -> _Cut | None:
        if not len(columns):
            return None
        bins, labels, weights = (
            self._bins[columns][:, rows],
            self._labels[rows],
            self._weights[rows],
        )
        is_used = np.bincount(bins.ravel(), minlength=len(self._values)) > 0
        column, value = self._columns[is_used], self._values[is_used]
        cells = (np.cumsum(is_used) - 1)[bins] * self._classes + labels
        histogram = np.bincount(
            cells.ravel(), np.tile(weights, len(columns)), len(value) * self._classes
        ).reshape(len(value), -1)
        whole = np.bincount(labels, weights, self._classes).astype(np.float64)
        # Every column's bins add up to the whole node.
        below = histogram.cumsum(axis=0) - np.outer(
            np.searchsorted(np.sort(columns), column), whole
        )
        is_word, has_next = column >= self.numeric, np.append(column[1:] == column[:-1], False)
        has_other = has_next | np.roll(has_next, 1)
        able = np.flatnonzero(np.where(is_word, has_other & (value != _OTHER_WORD), has_next))
        if not len(able):
            return None
        one_side = np.where(is_word[able, None], histogram[able], below[able])
        gains = _purity(one_side) + _purity(whole - one_side) - _purity(whole)
        best = able[gains.argmax()]
        midway = value[best] if is_word[best] else (value[best] + value[best + 1]) // 2
        return _Cut(float(gains.max()), int(column[best]), int(midway))


def _purity(by_class: np.ndarray) -> np.ndarray:
    return np.asarray((by_class**2).sum(axis=-1) / by_class.sum(axis=-1))


def _best_first(sample: _Sample, words: list[tuple[int, str]], random: np.random.Generator) -> Tree:
    """Always split the leaf that gains most. Split n makes the nodes 2n + 1 and 2n + 2."""
    waiting: list[tuple[float, int, _Cut, Ints]] = []
    made: dict[int, _Cut] = {}

    def consider(node: int, rows: Ints) -> None:
        if cut := sample.best_cut(rows, random):
            heapq.heappush(waiting, (-cut.gain, node, cut, rows))

    consider(0, np.arange(len(sample.table)))
    while waiting and len(made) < LEAVES - 1:
        _, node, cut, rows = heapq.heappop(waiting)
        made[node], high = cut, sample.goes_high(rows, cut)
        consider(2 * len(made) - 1, rows[~high])
        consider(2 * len(made), rows[high])

    leaves = (node for node in range(2 * len(made) + 1) if node not in made)
    child = {node: n for n, node in enumerate(made)} | {node: ~n for n, node in enumerate(leaves)}
    splits = []
    for number, cut in enumerate(made.values()):
        column, test = (cut.column, cut.value) if cut.column < sample.numeric else words[cut.value]
        splits.append(Split(column, test, low=child[2 * number + 1], high=child[2 * number + 2]))
    return Tree(splits)
