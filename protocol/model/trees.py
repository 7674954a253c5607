"""Trees as gateways grow them, on a grid that no data has shaped, and their encoder."""

import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from protocol.arrays import Floats, Ints, Mask
from protocol.errors import Rejected
from protocol.model.encoder import SPLIT, Encoder, Forest, Quantiles, Schema, Vocabulary

TREES, LEAVES = 32, 96
MOST_WORDS, LONGEST_WORD = 32, 64  # in one tree
STEPS_PER_OCTAVE = 8
_FINEST = 1e-3  # below it the grid is linear
_HIGHEST_LEVEL, _HIGHEST_PORT = 1000, 2**16  # the first is still finite as float32
_PORT = re.compile(r"port$|_p$", re.IGNORECASE)
# Knots so close that interpolating between them gives every float32 back.
_UNCHANGED = np.array([*(-(2.0**n) for n in range(120, -1, -24)), 0, 2.0**127], "<f4").tobytes()

Child = Annotated[int, Meta(ge=-LEAVES, lt=LEAVES)]  # a later split, or a leaf's complement


class Split(Struct, frozen=True, array_like=True):
    """A row goes `high` if its number lies above a level of the grid, or if it has a word."""

    column: Annotated[int, Meta(ge=0)]  # among the numeric ones, or the categorical for a word
    test: (
        Annotated[int, Meta(ge=-_HIGHEST_PORT, le=_HIGHEST_PORT)]
        | Annotated[str, Meta(max_length=LONGEST_WORD)]
    )
    low: Child
    high: Child


class Tree(Struct, frozen=True):
    splits: Annotated[list[Split], Meta(max_length=LEAVES - 1)]  # the root first

    def words(self) -> set[tuple[int, str]]:
        return {(split.column, split.test) for split in self.splits if isinstance(split.test, str)}

    def check(self, schema: Schema) -> None:
        """A device's tree runs on every other device, so it must end, and read only the row."""
        size, children = len(self.splits), []
        for number, split in enumerate(self.splits):
            columns = schema.categorical if isinstance(split.test, str) else schema.numeric
            if split.column >= len(columns):
                raise Rejected("malformed", "a tree tests a column that the fleet lacks")
            if 0 <= split.low <= number or 0 <= split.high <= number:
                raise Rejected("malformed", "a tree leads back to an earlier split")
            children += [split.low, split.high]
        if size and sorted(children) != [*range(~size, 0), *range(1, size)]:
            raise Rejected("malformed", "a tree does not reach each split and leaf once")
        if len(self.words()) > MOST_WORDS:
            raise Rejected("oversized", "a tree tests too many words")


def port_columns(schema: Schema) -> Mask:
    """Neighbouring ports are unrelated, so those keep their values."""
    return np.array([bool(_PORT.search(name.replace(".", "_"))) for name in schema.numeric], bool)


def levels(numbers: Floats, ports: Mask) -> Ints:
    """Each number's cell of the grid. A cell is 9% wide."""
    values = numbers.astype(np.float64)
    on_grid = STEPS_PER_OCTAVE * np.sign(values) * np.log2(1 + np.abs(values) / _FINEST)
    highest = np.where(ports, _HIGHEST_PORT, _HIGHEST_LEVEL)
    return np.asarray(np.rint(np.where(ports, values, on_grid)).clip(-highest, highest), np.int64)


def encoder_of(schema: Schema, trees: Sequence[Tree | None]) -> Encoder:
    """Each tree keeps its place, so that its leaves keep their numbers when others go.

    An empty place holds a single leaf. Release 0.1.0 can run the result.
    """
    words = sorted({word for tree in trees if tree for word in tree.words()})
    inputs = {word: len(schema.numeric) + place for place, word in enumerate(words)}
    splits, ports = np.zeros((len(trees), LEAVES - 1), SPLIT), port_columns(schema)
    splits["low"] = splits["high"] = ~0
    for place, tree in enumerate(trees):
        for number, split in enumerate(tree.splits if tree else []):
            if isinstance(split.test, str):
                test = inputs[split.column, split.test], 0.5
            else:
                test = split.column, _upper_edge(split.test, ports[split.column])
            splits[place, number] = *test, split.low, split.high
    by_column = ([w for c, w in words if c == column] for column in range(len(schema.categorical)))
    return Encoder(
        schema,
        [Quantiles(_UNCHANGED, _UNCHANGED)] * len(schema.numeric),
        [Vocabulary(known, len(known)) for known in by_column],
        forest=Forest(len(trees), LEAVES, splits.tobytes()),
    )


def _upper_edge(level: int, is_port: bool) -> float:
    if is_port:
        return level + 0.5
    edge = min(max(level, -_HIGHEST_LEVEL), _HIGHEST_LEVEL) + 0.5
    return float(np.sign(edge) * _FINEST * (2 ** (abs(edge) / STEPS_PER_OCTAVE) - 1))
