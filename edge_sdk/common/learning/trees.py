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
_MOST_AT_ONCE = 2**14  # values in one histogram, for a gateway's memory

Table = NDArray[np.int32]  # rows by columns: levels of the grid, and then the words' codes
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
    table = np.empty((len(flows), len(ports) + flows.words.shape[1]), np.int32)
    for column in range(len(ports)):
        table[:, column] = levels(flows.numbers[:, column], ports[column])
    for column, texts in enumerate(flows.words.T):
        table[:, len(ports) + column] = [words.get((column, text), _OTHER_WORD) for text in texts]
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


def _contrast(table: Table, ports: Mask, random: np.random.Generator) -> Table:
    """Rows that the site never sees. Against them, even one class grows a tree: its fence."""
    rows = random.permuted(table, axis=0)
    for values, is_port in zip(rows.T, ports, strict=False):
        octaves = random.normal(size=len(rows)) * (random.random(len(rows)) < _MOVED)
        moved = values * 2**octaves if is_port else values + STEPS_PER_OCTAVE * octaves
        values[:] = np.rint(moved).clip(-(2**16), 2**16)
    return rows


class _Sample:
    """Each column's distinct values are bins on one line, so one histogram serves many columns."""

    def __init__(self, table: Table, labels: Ints, weights: Weights, numeric: int) -> None:
        self.size, self.numeric = len(table), numeric
        self._labels, self._weights, self._classes = labels, weights, int(labels.max()) + 1
        distinct, self._bins = list[Table](), np.empty(table.T.shape, np.int32)
        for column, values in enumerate(table.T):
            found, places = np.unique(values, return_inverse=True)
            self._bins[column] = places + sum(map(len, distinct))
            distinct.append(found)
        self._values = np.concatenate(distinct)
        self._columns = np.repeat(np.arange(len(distinct)), list(map(len, distinct)))

    def best_cut(self, rows: Ints, random: np.random.Generator) -> _Cut | None:
        """By Gini, among some of the columns, or else among the others."""
        if (self._labels[rows] == self._labels[rows[0]]).all():
            return None

        def among(columns: Ints) -> _Cut | None:
            step = max(1, _MOST_AT_ONCE // len(rows))
            cuts = (self._cut(rows, columns[at : at + step]) for at in range(0, len(columns), step))
            return max(filter(None, cuts), default=None)

        columns = random.permutation(len(self._bins))
        some = max(1, int(_COLUMNS_PER_SPLIT * len(columns)))
        return among(columns[:some]) or among(columns[some:])

    def goes_high(self, rows: Ints, cut: _Cut) -> Mask:
        values = self._values[self._bins[cut.column, rows]]
        return np.asarray(values > cut.value if cut.column < self.numeric else values == cut.value)

    def _cut(self, rows: Ints, columns: Ints) -> _Cut | None:
        bins, labels = self._bins[np.ix_(columns, rows)], self._labels[rows]
        is_used = np.bincount(bins.ravel(), minlength=len(self._values)) > 0
        column, value, weights = self._columns[is_used], self._values[is_used], self._weights[rows]
        is_word, has_next = column >= self.numeric, np.append(column[1:] == column[:-1], False)
        has_other = has_next | np.append(False, has_next[:-1])
        able = np.flatnonzero(np.where(is_word, has_other & (value != _OTHER_WORD), has_next))
        if not len(able):
            return None
        cells = (np.cumsum(is_used) - 1)[bins] * self._classes + labels
        one_side = np.bincount(
            cells.ravel(), np.tile(weights, len(columns)), len(value) * self._classes
        ).reshape(len(value), -1)
        for number in columns[columns < self.numeric]:  # below a level, where a word stands alone
            own = one_side[slice(*np.searchsorted(column, [number, number + 1]))]
            own.cumsum(axis=0, out=own)
        gains = _gini_gains(one_side, np.bincount(labels, weights, self._classes), able)
        best = able[gains.argmax()]
        midway = value[best] if is_word[best] else (value[best] + value[best + 1]) // 2
        return _Cut(float(gains.max()), int(column[best]), int(midway))


def _gini_gains(one_side: np.ndarray, whole: np.ndarray, able: Ints) -> np.ndarray:
    """From each class's weight on one side of each cut, and in the whole node."""
    weight, squares = one_side.sum(axis=1)[able], np.einsum("ij,ij->i", one_side, one_side)[able]
    other_squares = whole @ whole - 2 * (one_side @ whole)[able] + squares
    purity = squares / weight + other_squares / (whole.sum() - weight)
    return np.asarray(purity - whole @ whole / whole.sum())


def _best_first(sample: _Sample, words: list[tuple[int, str]], random: np.random.Generator) -> Tree:
    """Always split the leaf that gains most. Split n makes the nodes 2n + 1 and 2n + 2."""
    waiting: list[tuple[float, int, _Cut, Ints]] = []
    made: dict[int, _Cut] = {}

    def consider(node: int, rows: Ints) -> None:
        if cut := sample.best_cut(rows, random):
            heapq.heappush(waiting, (-cut.gain, node, cut, rows))

    consider(0, np.arange(sample.size))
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
