"""A new forest: the fixed trees, and a few more that are grown on the coordinator's seed rows.

Wide tables gain much from those. They are a function of the set of seed rows: no order, chance or
forgotten class has a say, so any two fleets with those rows agree.
"""

import random

import numpy as np
from msgspec.structs import replace

from coordinator.data.encoder import fit_encoder
from coordinator.data.splitting import plain_digests
from coordinator.models.forest import collecting, solving
from coordinator.store.ledger import HOUSE, Balance, Draft
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import class_source
from coordinator.training.aggregation import class_sources
from edge_sdk.common.learning.training import Examples
from protocol.model.encoder import SPLIT, UNCHANGED, Encoder, Forest, Schema
from protocol.model.manifest import Classes
from protocol.model.partitions import Cut, Partition, is_port
from protocol.model.statistics import Statistics

TREES, LEAVES = 32, 128
_SEED = 31  # chosen on validation rows, as the shape below was
_COLUMNS = 2  # numeric ones in a tree
_WIDEST = 36  # of the bins, in levels of the grid: four and a half octaves
_WORD_CHANCE = 0.4  # that a tree tells the words of a categorical column apart
GROWN_TREES = 12
_TILT = 0.8  # while growing, so that rare classes get leaves of their own
_INPUTS_PER_SPLIT = 0.4


def draw(schema: Schema) -> list[Partition]:
    """The fixed trees, which are the same for any fleet with these columns.

    Columns are dealt like cards, so that each is used about as often as any other.
    """
    chance = random.Random(_SEED).random  # the only method whose results Python keeps stable
    deck: list[int] = []
    exact_next = {column: True for column, name in enumerate(schema.numeric) if is_port(name)}

    def deal(count: int) -> list[int]:
        hand: list[int] = []
        while len(hand) < min(count, len(schema.numeric)):
            if set(deck) <= set(hand):
                deck.extend(sorted(range(len(schema.numeric)), key=lambda _: chance()))
            hand.append(next(column for column in deck if column not in hand))
            deck.remove(hand[-1])
        return hand

    def factor() -> int:
        return int(chance() * 2**53) | 1

    def cut(column: int) -> Cut:
        """A port keeps its value in every second tree that it is dealt to."""
        if column in exact_next:
            exact_next[column] = not (is_exact := exact_next[column])
            if is_exact:
                return Cut(column, 0, 0, factor())
        width = round(_WIDEST ** chance())
        return Cut(column, width, int(chance() * width), factor())

    return [
        Partition(
            [cut(column) for column in deal(_COLUMNS)],
            [factor() if chance() < _WORD_CHANCE else 0 for _ in schema.categorical],
        )
        for _ in range(TREES)
    ]


def first_draft(schema: Schema, seed: OwnRows, classes: Classes, source: str) -> Draft:
    """Solved from the seed rows alone. Without any, it calls all flows benign."""
    fixed = Forest(0, LEAVES, b"", draw(schema))
    encoder, lineage = Encoder(schema, [], [], forest=fixed), list[str]()
    if len(held := set(seed.labels)) > 1:  # one class leaves a tree nothing to tell apart
        encoder, lineage = _with_grown(encoder, fixed, seed), [source, *map(class_source, held)]
    draft = Draft.from_base(base := Balance.of_forest(encoder, len(classes.names), lineage))
    totals = Statistics.nothing(len(classes.names))
    if own := collecting.own_statistics(seed, encoder, len(classes.names), source):
        draft.statistics[HOUSE], totals = own, own.weighted()
        draft.lineage |= {source, *class_sources(totals.rows)}
    solving.solve_from(totals, draft, base, classes)
    return draft


def _with_grown(encoder: Encoder, fixed: Forest, seed: OwnRows) -> Encoder:
    digests = plain_digests(seed.flows)
    order = np.array(sorted(range(len(digests)), key=lambda row: (digests[row], seed.labels[row])))
    words = fit_encoder(encoder.schema, seed.flows[order]).vocabularies
    plain = Encoder(encoder.schema, [UNCHANGED] * len(encoder.schema.numeric), words)
    splits = _grow(seed.examples(plain)[order], fixed.leaves)
    return replace(plain, forest=replace(fixed, trees=GROWN_TREES, splits=splits))


def _grow(rows: Examples, leaves: int) -> bytes:
    from sklearn.ensemble import RandomForestClassifier

    grown = RandomForestClassifier(
        GROWN_TREES, criterion="entropy", max_features=_INPUTS_PER_SPLIT, max_leaf_nodes=leaves,
        random_state=0,
    ).fit(rows.inputs, rows.labels, np.bincount(rows.labels)[rows.labels] ** -_TILT)  # fmt: skip
    splits = np.zeros((GROWN_TREES, leaves - 1), SPLIT)
    splits["low"] = splits["high"] = ~0  # for a tree that is a single leaf
    for own, tree in zip(splits, (each.tree_ for each in grown.estimators_), strict=True):
        inner = tree.children_left >= 0
        number = np.where(inner, np.cumsum(inner) - 1, ~(np.cumsum(~inner) - 1))
        used = own[: inner.sum()]
        used["input"], used["threshold"] = tree.feature[inner], tree.threshold[inner]
        used["low"] = number[tree.children_left[inner]]
        used["high"] = number[tree.children_right[inner]]
    return splits.tobytes()
