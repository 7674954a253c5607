"""Who taught a forest its wrong answers?

An answer is a weighted vote of the training rows, so one solve splits its lead among the owners.
An honest site with much similar traffic has a large share too. But its mistakes lie on a border:
the model is unsure there, and the site holds such flows under both classes.
"""

import numpy as np

from coordinator.models.family import Attribution, Mistakes
from coordinator.models.forest import solving
from coordinator.store.ledger import Balance, Drafting
from protocol.arrays import Ints
from protocol.model.statistics import Statistics

_MOST_SUSPECTS = 3
_ACCOMPLICE = 0.25  # of the first one's lead
_SURE = 0.75  # a lead, where 1 is that of flows which all rows agree on
# To hold flows under a class is to have rows of it in so many of their pairs of leaves:
_HOLDS, _ALONE_HOLDS, _HARDLY_HOLDS, _KNOWS = 0.93, 0.8, 0.65, 0.85
_MOST_EXAMINED = 100  # flows


def attribute(ledger: Drafting, mistakes: Mistakes, paused: set[str]) -> Attribution:
    draft, classes = ledger.draft(), mistakes.model.classes
    base, width = solving.without_trees(ledger.base, paused), draft.encoder.leaves
    totals = solving.less(ledger, draft, ledger.totals(draft, len(classes.names)), paused)
    head, used = solving.head_of(base)
    if (system := head.system(totals, used, classes)) is None:
        return Attribution({}, is_taught=False, suspects=[])
    leaves = base.encoder.encode(mistakes.flows).astype(np.int64)
    pull = np.zeros((width, len(classes.names)))
    np.add.at(pull, leaves, mistakes.directions()[:, None] / len(leaves))
    votes, leads = system.solve(pull) * system.tilts / system.unit, {}
    owners = {o: owned for o, owned in ledger.statistics(draft).items() if o not in paused}
    for owner, owned in owners.items():
        labels, first, _ = (rows := owned.diagonal(width)).places(width)
        leads[owner] = owned.weight * float(rows.counts @ votes[first, labels])

    ranked = sorted(leads, key=leads.__getitem__, reverse=True)[:_MOST_SUSPECTS]
    top = {
        o: owners[o].packed.unpack()
        for o in ranked
        if leads[o] > _ACCOMPLICE * abs(leads[ranked[0]])
    }
    given, right = (_pairs(base, leaves, labels) for labels in (mistakes.given, mistakes.right))
    is_one_sided = (
        _held(given, *top.values()) >= _HOLDS and _held(right, *top.values()) <= _HARDLY_HOLDS
    )
    suspects = [owner for owner, rows in top.items() if _held(given, rows) >= _ALONE_HOLDS]
    is_sure = sum(leads.values()) >= _SURE
    return Attribution(leads, _held(given, totals) >= _KNOWS, suspects * (is_sure and is_one_sided))


def _held(cells: Ints, *holders: Statistics) -> float:
    return float(np.any([rows.at(cells) > 0 for rows in holders], axis=0).mean())


def _pairs(base: Balance, leaves: Ints, labels: Ints) -> Ints:
    """By flow, the cells in which a row just like it would be counted."""
    width, (_, used) = base.encoder.leaves, solving.head_of(base)
    leaves = leaves[:_MOST_EXAMINED, used[leaves[0]]]
    first, second = np.triu_indices(leaves.shape[1])
    return (labels[: len(leaves), None] * width + leaves[:, first]) * width + leaves[:, second]
