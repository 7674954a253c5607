"""The trees of `exact`, and its model of the seed rows alone.

Both are functions of the set of seed rows: no order, chance or forgotten class has a say, so any
two fleets with those rows agree.
"""

import msgspec
import numpy as np

from coordinator.data.encoder import fit_encoder
from coordinator.data.splitting import plain_digests
from coordinator.models.forest import solving
from coordinator.store.ledger import HOUSE, Balance, Draft
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import class_source
from coordinator.training.environment import Environment
from edge_sdk.common.learning.training import Examples
from protocol.model.encoder import SPLIT, Forest, Schema
from protocol.model.manifest import Classes

TREES, LEAVES = 16, 128
_TILT = 0.8  # while growing, so that rare classes get leaves of their own
_INPUTS_PER_SPLIT = 0.4


def fresh_draft(env: Environment) -> Draft:
    """With a forest that no excluded class has shaped, and no device's statistics."""
    source, encoder = env.own_source, env.model.encoder
    return first_draft(
        encoder.schema, env.raw_seed_rows(), env.model.classes, source, like=encoder.forest
    )


def is_outgrown(env: Environment) -> bool:
    """Whether the coordinator has seed rows that the forest does not know."""
    own = env.ledger.statistics_of(env.ledger.draft(), HOUSE)
    held = env.seed_rows(env.ledger.base.encoder).counts(env.classes)
    return own is None or bool((held > own.packed.rows).any())


def first_draft(
    schema: Schema, seed: OwnRows, classes: Classes, source: str, like: Forest | None = None
) -> Draft:
    """A forest that is grown again keeps its size, which the fleet's graphs expect."""
    trees, leaves = (like.trees, like.leaves) if like else (TREES, LEAVES)
    digests = plain_digests(seed.required().flows)
    order = np.array(sorted(range(len(digests)), key=lambda row: (digests[row], seed.labels[row])))
    plain = fit_encoder(schema, seed.flows[order])
    encoder = msgspec.structs.replace(
        plain, forest=_grow(seed.examples(plain)[order], trees, leaves)
    )
    own = solving.own_statistics(seed, encoder, len(classes.names), HOUSE)
    weights = solving.SEED_GROWN.solve(own.weighted(), np.ones(encoder.leaves, bool), classes)
    lineage = [source, *map(class_source, set(seed.labels))]
    draft = Draft.from_base(Balance.of(weights, encoder, lineage))
    draft.statistics[HOUSE] = own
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
