"""Flows as they are read, and their encoding as a model's input in [-1, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from protocol.arrays import Floats, Ints, Mask

Texts = NDArray[np.object_]


class Schema(Struct, frozen=True):
    """The columns that a fleet's files must have."""

    numeric: list[str]
    categorical: list[str]
    label: str


@dataclass(frozen=True)
class Flows:
    numbers: Floats  # (rows, numeric columns)
    words: Texts  # (rows, categorical columns)
    labels: Texts  # (rows,), empty strings where there is no label

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Ints | Mask | slice) -> "Flows":
        return Flows(self.numbers[rows], self.words[rows], self.labels[rows])

    @classmethod
    def concatenate(cls, parts: Sequence["Flows"]) -> "Flows":
        return cls(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.words for part in parts]),
            np.concatenate([part.labels for part in parts]),
        )


class Quantiles(Struct, frozen=True):
    """A piecewise linear map from `knots` to `levels`, both little-endian float32."""

    knots: bytes
    levels: bytes


class Vocabulary(Struct, frozen=True):
    """A one-hot code. `slots` never changes, so a refitted encoder fits the same graphs."""

    words: list[str]
    slots: int


class Encoder(Struct, frozen=True):
    schema: Schema
    quantiles: list[Quantiles]
    vocabularies: list[Vocabulary]

    @property
    def width(self) -> int:
        return len(self.quantiles) + sum(vocabulary.slots for vocabulary in self.vocabularies)

    def encode(self, flows: Flows) -> Floats:
        encoded = np.zeros((len(flows), self.width), np.float32)
        for column, scale in enumerate(self.quantiles):
            knots, levels = np.frombuffer(scale.knots, "<f4"), np.frombuffer(scale.levels, "<f4")
            encoded[:, column] = np.interp(flows.numbers[:, column], knots, levels)
        start = len(self.quantiles)
        for column, vocabulary in enumerate(self.vocabularies):
            for slot, word in enumerate(vocabulary.words):
                encoded[:, start + slot] = flows.words[:, column] == word
            start += vocabulary.slots
        return encoded
