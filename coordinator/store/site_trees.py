"""The trees that sites grew in a forest of folder format 3. They are only ever dropped."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from protocol.model.encoder import SPLIT, UNCHANGED, Encoder, Forest, Schema, Vocabulary
from protocol.model.partitions import FINEST, HIGHEST_LEVEL, STEPS_PER_OCTAVE, is_port

_LEAVES = 96


class Split(Struct, frozen=True, array_like=True):
    """A row goes `high` if its number lies above a level of the grid, or if it has a word."""

    column: int  # among the numeric ones, or the categorical for a word
    test: int | str
    low: int  # a later split, or a leaf's complement
    high: int


class Tree(Struct, frozen=True):
    splits: list[Split]  # the root first


class OwnedTree(Struct, frozen=True):
    tree: Tree
    sources: frozenset[str]  # the site that grew it, and the classes that it saw


def encoder_of(schema: Schema, trees: Sequence[Tree]) -> Encoder:
    """It knows only these trees' words, so that none of a dropped tree stays."""
    tests = (split for tree in trees for split in tree.splits)
    words = sorted({(each.column, each.test) for each in tests if isinstance(each.test, str)})
    inputs = {word: len(schema.numeric) + place for place, word in enumerate(words)}
    splits = np.zeros((len(trees), _LEAVES - 1), SPLIT)
    splits["low"] = splits["high"] = ~0
    for place, tree in enumerate(trees):
        for number, split in enumerate(tree.splits):
            if isinstance(split.test, str):
                test = inputs[split.column, split.test], 0.5
            else:
                test = split.column, _upper_edge(split.test, schema.numeric[split.column])
            splits[place, number] = *test, split.low, split.high
    by_column = ([w for c, w in words if c == column] for column in range(len(schema.categorical)))
    return Encoder(
        schema,
        [UNCHANGED] * len(schema.numeric),
        [Vocabulary(known, len(known)) for known in by_column],
        forest=Forest(len(trees), _LEAVES, splits.tobytes()),
    )


def _upper_edge(level: int, column: str) -> float:
    if is_port(column):
        return level + 0.5
    edge = min(max(level, -HIGHEST_LEVEL), HIGHEST_LEVEL) + 0.5
    return float(np.sign(edge) * FINEST * (2 ** (abs(edge) / STEPS_PER_OCTAVE) - 1))
