"""Flows as they are read, and their encoding as a model's input in [-1, 1]."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, cast

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from protocol.arrays import Floats, Ints, Mask
from protocol.model.bitvectors import Bitvectors
from protocol.model.partitions import Partition, Partitions
from protocol.origins import NOWHERE

Texts = NDArray[np.object_]
# A child is a later split of the same tree, or the complement of a leaf's number.
SPLIT = np.dtype([("input", "<i4"), ("threshold", "<f4"), ("low", "<i4"), ("high", "<i4")])
_MANY_ROWS = 256  # from which tables of bits repay the time that they take to build


class Schema(Struct, frozen=True):
    """The columns that a fleet's files must have, or else the form of its arrays' rows."""

    numeric: list[str]
    categorical: list[str]
    label: str
    shape: list[int] = []
    kind: str = ""  # "integer" or "floating-point"
    columns: list[str] = []  # of a file that has no header
    renamed: dict[str, str] = {}  # labels as files write them, folded, and the class that is meant


@dataclass(frozen=True)
class Flows:
    numbers: Floats  # (rows, numeric columns)
    words: Texts  # (rows, categorical columns)
    labels: Texts  # (rows,), empty strings where there is no label
    origins: NDArray[np.object_] | None = None  # (rows, 3): each one's `Origin`, for erasure alone

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Ints | Mask | slice) -> "Flows":
        origins = None if self.origins is None else self.origins[rows]
        return Flows(self.numbers[rows], self.words[rows], self.labels[rows], origins)

    def all_origins(self) -> NDArray[np.object_]:
        return (
            np.array([NOWHERE] * len(self), object).reshape(-1, 3)
            if self.origins is None
            else self.origins
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Flows"]) -> "Flows":
        has_origins = any(part.origins is not None for part in parts)
        return cls(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.words for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.all_origins() for part in parts]) if has_origins else None,
        )


class Quantiles(Struct, frozen=True):
    """A piecewise linear map from `knots` to `levels`, both little-endian float32."""

    knots: bytes
    levels: bytes

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        knots, levels = np.frombuffer(self.knots, "<f4"), np.frombuffer(self.levels, "<f4")
        return knots.astype(np.float64), levels.astype(np.float64)

    def pieces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each one's start, slope and first level. The two outer ones are flat."""
        knots, levels = self.points()
        widths = np.diff(knots)
        slopes = np.diff(levels) / np.where(widths, widths, 1)
        return np.append(-1e300, knots), np.pad(slopes, 1), np.append(levels[0], levels)


# Knots so close that interpolating between them gives every float32 back.
_KNOTS = np.array([*(-(2.0**n) for n in range(120, -1, -24)), 0, 2.0**127], "<f4").tobytes()
UNCHANGED = Quantiles(_KNOTS, _KNOTS)


class Vocabulary(Struct, frozen=True):
    """A one-hot code. `slots` never changes, so a refitted encoder fits the same graphs."""

    words: list[str]
    slots: int


class Forest(Struct, frozen=True, dict=True, omit_defaults=True):
    """A forest model's features: a row's leaf in each fixed tree, and then in each grown one."""

    trees: int  # that were grown on rows
    leaves: int  # places in each tree; a small tree leaves some unused
    splits: bytes  # `leaves - 1` for each grown tree, its root first
    partitions: list[Partition] = []  # the fixed trees

    def leaves_of(self, inputs: Floats) -> Ints:
        """For each row and grown tree, the leaf's number among those of all grown trees."""
        if len(inputs) == 1:  # faster without a call of numpy for each level
            return np.array([self._walk(inputs.tolist()[0])], np.int64)
        if len(inputs) >= _MANY_ROWS:
            return self._bitvectors.leaves_of(inputs)
        splits = np.frombuffer(self.splits, SPLIT).reshape(self.trees, -1)
        places = np.zeros((len(inputs), self.trees), np.int64)
        rows, trees = np.nonzero(places >= 0)
        while len(rows):
            split = splits[trees, places[rows, trees]]
            low = inputs[rows, split["input"]] <= split["threshold"]
            places[rows, trees] = children = np.where(low, split["low"], split["high"])
            rows, trees = rows[children >= 0], trees[children >= 0]
        return ~places + self.leaves * np.arange(self.trees)

    def _walk(self, row: list[float]) -> list[int]:
        found = []
        for tree, splits in enumerate(self._trees):
            place = 0
            while place >= 0:
                column, threshold, low, high = splits[place]
                place = low if row[column] <= threshold else high
            found.append(~place + self.leaves * tree)
        return found

    @cached_property
    def _bitvectors(self) -> Bitvectors:
        return Bitvectors(self._trees, self.leaves)

    @cached_property
    def _trees(self) -> list[list[tuple[int, float, int, int]]]:
        splits: Any = np.frombuffer(self.splits, SPLIT).reshape(self.trees, -1).tolist()
        return list(splits)


class Encoder(Struct, frozen=True, dict=True):
    schema: Schema
    quantiles: list[Quantiles]
    vocabularies: list[Vocabulary]
    span: tuple[float, float] | None = None  # of an array's values, in place of the above
    forest: Forest | None = None  # if there is one, the model's input is a row's leaves in it

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row, as a model takes it."""
        if self.forest:
            return (len(self.forest.partitions) + self.forest.trees,)
        return tuple(self.schema.shape) or (self._columns,)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def leaves(self) -> int:
        return self.width * self.forest.leaves if self.forest else 0

    def encode(self, flows: Flows) -> Floats:
        if not (forest := self.forest):
            return self._scale(flows)
        leaves, fixed = np.empty((len(flows), self.width), np.float32), len(forest.partitions)
        if fixed:
            leaves[:, :fixed] = self._partitions.leaves_of(flows.numbers, flows.words)
        if forest.trees:
            leaves[:, fixed:] = forest.leaves_of(self._scale(flows)) + fixed * forest.leaves
        return leaves

    @cached_property
    def _partitions(self) -> Partitions:
        forest = cast(Forest, self.forest)
        return Partitions(forest.partitions, len(self.schema.numeric), forest.leaves)

    @cached_property
    def _columns(self) -> int:
        return len(self.quantiles) + sum(vocabulary.slots for vocabulary in self.vocabularies)

    def _scale(self, flows: Flows) -> Floats:
        if self.span:
            low, high = self.span
            middle, half = (low + high) / 2, (high - low) / 2 or 1
            return np.asarray((flows.numbers.clip(low, high) - middle) / half, np.float32)
        if len(flows) == 1:  # a call of numpy for each column would cost as much as the model
            return self._scale_one(flows.numbers.tolist()[0], flows.words.tolist()[0])[None]
        encoded = np.zeros((len(flows), self._columns), np.float32)
        if self._unchanged:
            encoded[:, : len(self.quantiles)] = flows.numbers.clip(*self._unchanged)
        else:
            for column, scale in enumerate(self.quantiles):
                encoded[:, column] = np.interp(flows.numbers[:, column], *scale.points())
        for places, words in zip(self._places, flows.words.T.tolist(), strict=True):
            ones = np.fromiter(map(places.get, words, repeat(-1)), np.int64, len(words))
            encoded[ones >= 0, ones[ones >= 0]] = 1
        return encoded

    def _scale_one(self, numbers: list[float], words: list[str]) -> Floats:
        """By the arithmetic of `np.interp`."""
        row = np.zeros(self._columns, np.float32)
        row[: len(numbers)] = [
            slopes[(at := bisect_right(starts, number) - 1)] * (number - starts[at]) + levels[at]
            for number, (starts, slopes, levels) in zip(numbers, self._pieces, strict=True)
        ]
        for places, word in zip(self._places, words, strict=True):
            if word in places:
                row[places[word]] = 1
        return row

    @cached_property
    def _unchanged(self) -> tuple[float, float] | None:
        """The range within which every number stays as it is, as for grown trees."""
        points = {data for each in self.quantiles for data in (each.knots, each.levels)}
        knots = np.frombuffer(points.pop() if len(points) == 1 else b"", "<f4")
        return (knots[0], knots[-1]) if len(knots) else None

    @cached_property
    def _pieces(self) -> list[list[Sequence[float]]]:
        return [[array("d", part.tolist()) for part in each.pieces()] for each in self.quantiles]

    @cached_property
    def _places(self) -> list[dict[str, int]]:
        """For each categorical column, where in a row each of its words goes."""
        starts = accumulate((each.slots for each in self.vocabularies), initial=len(self.quantiles))
        return [
            {word: start + slot for slot, word in enumerate(vocabulary.words)}
            for vocabulary, start in zip(self.vocabularies, starts, strict=False)
        ]
