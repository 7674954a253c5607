"""Solve a draft's model from the statistics that may count."""

import numpy as np
from msgspec.structs import replace

from coordinator.models.forest.familiarity import familiar
from coordinator.models.forest.ridge import Head
from coordinator.store.ledger import (
    HOUSE,
    Balance,
    Draft,
    Drafting,
    OwnedTree,
    OwnerStatistics,
    to_fixed,
)
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import device_of_source
from coordinator.training.aggregation import class_sources
from coordinator.training.environment import Environment
from protocol.arrays import Mask
from protocol.model.encoder import Encoder
from protocol.model.manifest import Classes
from protocol.model.statistics import Statistics
from protocol.model.trees import LEAVES, encoder_of

SEED_GROWN, SITE_GROWN = Head(ridge=20), Head(ridge=2, tilt=0.3)
_PAGE = 2**14


def solve(env: Environment, draft: Draft) -> None:
    """The statistics of data under a request are dropped, whichever request is being served."""
    ledger, welcome = env.ledger, {HOUSE, env.own_source, *(d.source for d in env.active())}
    counted = {source: device_of_source(source) for source in draft.lineage}
    for owner in {HOUSE, *draft.statistics, *(counted[s] for s in counted.keys() - welcome)}:
        if owner and (owned := ledger.statistics_of(draft, owner)) and owned.source not in welcome:
            draft.statistics[owner] = None
    base, changed = ledger.base_under(draft), {HOUSE, *draft.statistics}
    draft.lineage = {
        *base.lineage,
        *(s for s, owner in counted.items() if owner and owner not in changed and s in welcome),
        *(owned.source for owner in changed if (owned := ledger.statistics_of(draft, owner))),
    }
    paused = {device.pseudonym for device in env.active() if device.is_paused}
    solve_without(ledger, draft, env.model.classes.masking(env.excluded_classes()), paused)


def solve_without(ledger: Drafting, draft: Draft, classes: Classes, paused: set[str]) -> None:
    """What the `paused` owners gave stays in the ledger, but has no part in the model."""
    totals, base = ledger.totals(draft, len(classes.names)), ledger.base_under(draft)
    solve_from(less(ledger, draft, totals, paused), draft, without_trees(base, paused), classes)
    draft.totals = totals
    draft.lineage.update(class_sources(totals.rows))


def solve_from(totals: Statistics, draft: Draft, base: Balance, classes: Classes) -> None:
    head, used = head_of(base)
    draft.encoder = base.encoder
    draft.familiar = familiar(totals, used, classes) if base.trees else None
    draft.post(HOUSE, to_fixed(head.solve(totals, used, classes)) - draft.total)


def head_of(base: Balance) -> tuple[Head, Mask]:
    """And the leaves that it gives weights."""
    if not base.trees:
        return SEED_GROWN, np.ones(base.encoder.leaves, bool)
    sizes = [len(owned.tree.splits) + 1 if owned else 0 for owned in base.trees]
    return SITE_GROWN, (np.arange(LEAVES) < np.array(sizes)[:, None]).ravel()


def less(ledger: Drafting, draft: Draft, totals: Statistics, owners: set[str]) -> Statistics:
    held = filter(None, (ledger.statistics_of(draft, owner) for owner in owners))
    return Statistics.total(totals, (owned.weighted() * -1 for owned in held)) if owners else totals


def without_trees(base: Balance, owners: set[str]) -> Balance:
    def stays(owned: OwnedTree) -> bool:
        return owners.isdisjoint(map(device_of_source, owned.sources))

    trees = [owned if owned and stays(owned) else None for owned in base.trees]
    if trees == base.trees:
        return base
    encoder = encoder_of(base.encoder.schema, [owned.tree if owned else None for owned in trees])
    return replace(base, trees=trees, encoder=encoder)


def own_statistics(rows: OwnRows, encoder: Encoder, classes: int, source: str) -> OwnerStatistics:
    examples = rows.examples(encoder)
    by_class = (examples[examples.labels == label] for label in range(classes))
    pages = (
        [
            (each.inputs[at : at + _PAGE].astype(np.int64), each.copies[at : at + _PAGE])
            for at in range(0, len(each), _PAGE)
        ]
        for each in by_class
    )
    return OwnerStatistics.of(
        HOUSE, source, Statistics.count(pages, encoder.leaves), encoder.leaves
    )
