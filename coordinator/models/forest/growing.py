"""The forest, and the model of the seed rows alone. Both are functions of the set of seed rows:
no order, chance or forgotten class has a say, so any two fleets with those rows agree.
"""

import msgspec
import numpy as np

from coordinator.data.encoder import fit_encoder
from coordinator.data.splitting import plain_digests
from coordinator.models.forest import ridge
from coordinator.store.ledger import HOUSE, Balance, Draft, OwnerStatistics
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import class_source
from edge_sdk.common.learning.training import Examples
from protocol.errors import InvalidInput
from protocol.model.encoder import SPLIT, Encoder, Forest, Schema
from protocol.model.statistics import Statistics

TREES, LEAVES = 16, 128
_MOST_CLASSES = (
    2**31 // (TREES * LEAVES) ** 2
)  # packed statistics count their way to a cell in 32 bits
_TILT = 0.8  # while growing, so that rare classes get leaves of their own
_INPUTS_PER_SPLIT = 0.4


def check_classes(classes: int) -> None:
    if classes > _MOST_CLASSES:
        raise InvalidInput(f"the exact model takes up to {_MOST_CLASSES} classes; use another")


def first_draft(
    schema: Schema, seed: OwnRows, classes: int, source: str, like: Forest | None = None
) -> Draft:
    """A forest that is grown again keeps its size, which the fleet's graphs expect."""
    trees, leaves = (like.trees, like.leaves) if like else (TREES, LEAVES)
    check_classes(classes)
    digests = plain_digests(seed.required().flows)
    order = np.array(sorted(range(len(digests)), key=lambda row: (digests[row], seed.labels[row])))
    plain = fit_encoder(schema, seed.flows[order])
    encoder = msgspec.structs.replace(
        plain, forest=_grow(seed.examples(plain)[order], trees, leaves)
    )
    own = _count(encoder, seed.examples(encoder), classes)
    weights = ridge.solve([(own, ridge.FULL_WEIGHT)], encoder.leaves, excluded=[])
    lineage = [source, *map(class_source, set(seed.labels))]
    draft = Draft.from_base(Balance.of(weights, encoder, lineage))
    draft.statistics[HOUSE] = OwnerStatistics(HOUSE, HOUSE, own.pack())
    return draft


def _grow(rows: Examples, trees: int, leaves: int) -> Forest:
    from sklearn.ensemble import RandomForestClassifier

    grown = RandomForestClassifier(
        trees, criterion="entropy", max_features=_INPUTS_PER_SPLIT, max_leaf_nodes=leaves,
        random_state=0,
    ).fit(rows.inputs, rows.labels, np.bincount(rows.labels)[rows.labels] ** -_TILT)  # fmt: skip
    splits = np.zeros((trees, leaves - 1), SPLIT)
    splits["low"] = splits["high"] = ~0  # for a tree that is a single leaf
    for own, tree in zip(splits, (each.tree_ for each in grown.estimators_), strict=True):
        inner = tree.children_left >= 0
        number = np.where(inner, np.cumsum(inner) - 1, ~(np.cumsum(~inner) - 1))
        used = own[: inner.sum()]
        used["input"], used["threshold"] = tree.feature[inner], tree.threshold[inner]
        used["low"] = number[tree.children_left[inner]]
        used["high"] = number[tree.children_right[inner]]
    return Forest(trees, leaves, splits.tobytes())


def _count(encoder: Encoder, rows: Examples, classes: int) -> Statistics:
    by_class = (rows[rows.labels == label] for label in range(classes))
    pages = ([(each.inputs.astype(np.int64), each.copies)] for each in by_class)
    return Statistics.count(pages, encoder.leaves)
