"""Solve a draft's model from the sum of its statistics."""

from collections.abc import Collection

import numpy as np

from coordinator.store.ledger import HOUSE, Balance, Draft, Drafting, Solved, to_fixed
from coordinator.store.records import device_of_source
from coordinator.training.aggregation import class_sources
from coordinator.training.environment import Environment
from protocol.arrays import Mask
from protocol.model import ridge
from protocol.model.manifest import Classes
from protocol.model.statistics import Statistics

# Chosen on validation rows. Trees that were grown on the rows that they count need more penalty.
_FIXED, _WITH_OWN_TREES = ridge.Head(ridge=6.0, tilt=0.3), ridge.Head(ridge=20.0, tilt=0.35)
_SITE_GROWN = ridge.Head(ridge=2, tilt=0.3)


def solve(env: Environment, draft: Draft) -> None:
    classes = env.model.classes.masking(env.excluded_classes())
    solve_without(env.ledger, draft, classes, env.paused())


def solve_without(ledger: Drafting, draft: Draft, classes: Classes, paused: set[str]) -> None:
    """What the `paused` owners gave stays in the ledger, but has no part in the model."""
    base, changed = ledger.base_under(draft), {HOUSE, *draft.statistics}
    totals = draft.totals = ledger.totals(draft, len(classes.names))
    draft.lineage = {
        *base.lineage,
        *(s for s in draft.lineage if (owner := device_of_source(s)) and owner not in changed),
        *(owned.source for owner in changed if (owned := ledger.statistics_of(draft, owner))),
        *class_sources(totals.rows),
    }
    solve_from(less(ledger, draft, totals, paused), draft, base, classes, paused)


def solve_from(
    totals: Statistics, draft: Draft, base: Balance, classes: Classes, paused: Collection[str] = ()
) -> None:
    (head, used), draft.encoder = head_of(base), base.encoder
    table = head.solve(totals, used, classes, base.encoder.width, by_cholesky)
    draft.post(HOUSE, to_fixed(table.astype(np.float32).ravel()) - draft.total)
    if has_fixed_trees(base):
        draft.solved = Solved(head, len(classes.names), classes.masked, frozenset(paused))


def by_cholesky(upper: np.ndarray, table: np.ndarray) -> np.ndarray:
    import scipy.linalg

    # The transpose is in LAPACK's order, so that it is factored in place.
    factor = scipy.linalg.cho_factor(upper.T, lower=True, overwrite_a=True, check_finite=False)
    return np.asarray(scipy.linalg.cho_solve(factor, table, check_finite=False))


def head_of(base: Balance) -> tuple[ridge.Head, Mask]:
    """And the leaves that may get weights: a forest that sites grew can have empty places."""
    leaves = base.encoder.leaves
    if base.trees:
        standing = [owned is not None for owned in base.trees]
        return _SITE_GROWN, np.repeat(standing, leaves // len(standing))
    return _WITH_OWN_TREES if base.lineage else _FIXED, np.ones(leaves, bool)


def has_fixed_trees(base: Balance) -> bool:
    """A forest from before folder format 4 has none, until a run moves it."""
    return bool((forest := base.encoder.forest) and forest.partitions)


def less(ledger: Drafting, draft: Draft, totals: Statistics, owners: set[str]) -> Statistics:
    held = filter(None, (ledger.statistics_of(draft, owner) for owner in owners))
    return Statistics.total(totals, (owned.weighted() * -1 for owned in held)) if owners else totals
